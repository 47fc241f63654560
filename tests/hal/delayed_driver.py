"""A driver that wraps another, and runs its work late and in any order that the fences allow."""

import random
import threading
import time
from dataclasses import dataclass, field

import pytest

from iree_py.errors import DeviceError
from iree_py.hal.device import Device, Driver, Fence
from iree_py.hal.registry import DRIVERS


class DelayedFence(Fence):
    def __init__(self):
        self.done = threading.Event()
        self.error = None

    def wait(self, timeout=None):
        if not self.done.wait(timeout):
            return False
        if self.error is not None:
            raise self.error
        return True


class DelayedDevice(Device):
    def __init__(self, inner, driver):
        self.inner = inner
        self.driver = driver
        self.info = inner.info
        self.allocator = inner.allocator
        self.workers = inner.workers
        self.checks_bounds = inner.checks_bounds
        self.threads = []

    @property
    def host_share(self):
        return 0.0

    def load(self, format, data):
        return self.inner.load(format, data)

    def record(self, commands):
        return self.inner.record(commands)

    def submit(self, commands, after=()):
        return self.later("submit", lambda: self.inner.submit(commands), after)

    def write(self, source, destination, after=()):
        return self.later("write", lambda: self.inner.write(source, destination), after)

    def read(self, source, destination, after=()):
        return self.later("read", lambda: self.inner.read(source, destination), after)

    def close(self):
        for thread in self.threads:
            thread.join()
        self.inner.close()

    def later(self, kind, start, after):
        driver, fence, after = self.driver, DelayedFence(), list(after)
        driver.calls.append(kind)
        fails = driver.fail_after is not None and len(driver.calls) > driver.fail_after
        delay = driver.least_delay + driver.random.choice([0, 0, 0.001, 0.003])

        def work():
            try:
                for earlier in after:
                    earlier.wait()
                time.sleep(delay)
                if fails:
                    raise DeviceError("The device has fallen off the bus.")
                start().wait()
            except Exception as error:
                fence.error = error
            fence.done.set()

        thread = threading.Thread(target=work)
        thread.start()
        self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]
        return fence


@dataclass
class DelayedDriver(Driver):
    """Its fields may be changed while a session is open."""

    inner: Driver
    random: random.Random
    fail_after: int | None = None  # so many `calls`; all later ones fail
    least_delay: float = 0.0
    calls: list = field(default_factory=list)

    @property
    def options(self):
        return self.inner.options

    def devices(self):
        return self.inner.devices()

    def open(self, index, options):
        return DelayedDevice(self.inner.open(index, options), self)


@pytest.fixture
def delayed():
    """`delayed("opencl", seed=1)` registers such a driver, and returns its name."""
    names = []

    def register(driver, seed=0, **fields):
        names.append(f"delayed-{driver}-{len(names)}")
        DRIVERS.register(names[-1], DelayedDriver(DRIVERS[driver], random.Random(seed), **fields))
        return names[-1]

    yield register
    for name in names:
        DRIVERS.unregister(name)
