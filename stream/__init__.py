"""The stream dialect: buffers, lifetimes, and where each dispatch runs."""
