"""OpenCL's errors as ours."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from iree_py.errors import DeviceError, OutOfMemoryError

# A runtime may put off an allocation until the buffer is first used, so any call can give these.
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def error_for(code: int | None, message: str) -> DeviceError:
    if code in _OUT_OF_MEMORY:
        return OutOfMemoryError(
            f"{message}\nFree memory on the device, use smaller inputs, or list more devices "
            "with `memory=` caps."
        )
    return DeviceError(message)


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        code = getattr(error, "code", None)  # pyopencl's own checks have none
        raise error_for(code, f"OpenCL could not {action}: {error}") from error
