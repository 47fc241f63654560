"""The flow dialect: what runs together."""
