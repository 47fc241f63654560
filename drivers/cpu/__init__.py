"""The CPU driver: object code, linked in this process and run on a native thread pool."""

from iree_py.drivers.cpu.device import CpuDriver

DRIVER = CpuDriver()
