"""The tensor dialect: what is computed, in a few primitives over symbolic dims."""
