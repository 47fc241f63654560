"""Targets: from kernels to the binaries that drivers load."""
