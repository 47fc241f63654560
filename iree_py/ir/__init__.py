"""The IR core: types, dims, ops, regions, text and passes. It knows no operator."""
