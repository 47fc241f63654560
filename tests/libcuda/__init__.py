"""A stand-in for NVIDIA's libcuda, under the real cuda-python, that interprets PTX.

It allows only what NVIDIA's documents promise, so it refuses some things that a GPU gets away with.
"""

from contextlib import contextmanager

from tests.libcuda import library
from tests.libcuda.machine import Machine


@contextmanager
def plugged_in(**properties):
    """Give this process fresh stand-in GPUs. Outside the block, CUDA finds no device."""
    library.load()
    before, library.machine = library.machine, Machine(**properties)
    try:
        yield library.machine
    finally:
        library.machine = before
