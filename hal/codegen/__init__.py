"""From one dispatch to kernels, in an IR that names no back end."""
