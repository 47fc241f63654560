"""The hardware abstraction layer, and the code generators behind it."""
