"""NVIDIA GPUs, through the driver API of cuda-python. It needs no CUDA toolkit."""

from __future__ import annotations

from collections.abc import Mapping

from iree_py.errors import DeviceError
from iree_py.hal.device import Device, DeviceInfo, Driver


class CudaDriver(Driver):
    def devices(self) -> list[DeviceInfo]:
        try:
            from iree_py.drivers.cuda.discovery import list_devices
        except ImportError as error:
            raise DeviceError(
                f"The cuda driver needs cuda-python's bindings ({error}). "
                "Install them with: pip install cuda-bindings"
            ) from error
        return list_devices()

    def open(self, index: int, options: Mapping[str, str]) -> Device:
        info = self.devices()[index]
        from iree_py.drivers.cuda.device import CudaDevice

        return CudaDevice(info)


DRIVER = CudaDriver()
