"""An interpreter of the PTX that LLVM emits, in which one NumPy operation serves many threads."""
