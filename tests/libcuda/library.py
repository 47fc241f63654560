"""A shared library named libcuda.so.1, whose functions are those of `api`."""

import ctypes
import functools
import os
import struct
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from tests.libcuda import api
from tests.libcuda.machine import CudaError, Machine

SONAME = "libcuda.so.1"

machine = Machine(gpu_count=0)
_lock = threading.RLock()
_callbacks = {}


def is_displaced():
    """Whether the process already has NVIDIA's own library."""
    try:
        ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        return False
    return not _callbacks


@functools.cache
def load():
    """cuda-python takes the library that is already loaded, and asks it for each function."""
    for name, function in api.FUNCTIONS.items():
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *function.__annotations__.values())
        _callbacks[name.encode()] = signature(functools.partial(_call, function))
    _callbacks[b"cuGetProcAddress"] = _get_proc_address
    with tempfile.NamedTemporaryFile() as file:
        file.write(_shared_object("cuGetProcAddress_v2", _address(_get_proc_address)))
        file.flush()
        return ctypes.CDLL(file.name)


def _address(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
def _get_proc_address(name, found):
    found[0] = _address(_callbacks[name]) if name in _callbacks else None
    return 0


def _call(function, *arguments):
    with _lock:
        machine.calls[function.__name__] += 1
        try:
            function(machine, *arguments)
        except CudaError as error:
            return machine.report(error)
        except BaseException:  # ctypes would print it and return success
            return machine.report(CudaError("UNKNOWN", traceback.format_exc()))
        return 0


def _shared_object(symbol, address):
    """An ELF file with no code and one absolute symbol, so that the tests need no C compiler."""
    strings = f"\0{SONAME}\0{symbol}\0".encode()
    global_function, absolute = 0x12, 0xFFF1
    symbols = bytes(24) + struct.pack(
        "<IBBHQQ", len(SONAME) + 2, global_function, 0, absolute, address, 0
    )
    hashes = struct.pack("<5I4x", 1, 2, 1, 0, 0)  # one bucket, which holds symbol 1
    dynamic_at, dynamic_size = 64 + 3 * 56, 7 * 16
    hashes_at = dynamic_at + dynamic_size
    symbols_at = hashes_at + len(hashes)
    strings_at = symbols_at + len(symbols)
    # DT_SONAME, DT_HASH, DT_SYMTAB, DT_SYMENT, DT_STRTAB, DT_STRSZ and DT_NULL
    tags = {14: 1, 4: hashes_at, 6: symbols_at, 11: 24, 5: strings_at, 10: len(strings), 0: 0}
    dynamic = b"".join(struct.pack("<2Q", *entry) for entry in tags.items())

    def segment(kind, start, size, alignment):
        return struct.pack("<2I6Q", kind, 6, start, start, start, size, size, alignment)

    with Path(sys.executable).open("rb") as file:
        processor = file.read(20)[18:]
    header = b"\x7fELF\2\1\1".ljust(16, b"\0") + b"\3\0" + processor
    header += struct.pack("<I3QI6H", 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0)
    segments = (
        segment(1, 0, strings_at + len(strings), 1 << 16)  # PT_LOAD
        + segment(2, dynamic_at, dynamic_size, 8)  # PT_DYNAMIC
        + segment(0x6474E551, 0, 0, 16)  # PT_GNU_STACK: the stack need not be executable
    )
    return header + segments + dynamic + hashes + symbols + strings
