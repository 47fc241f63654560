"""An open OpenCL device, with a queue for kernels and one for copies in each direction."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, cast

import pyopencl as cl

from iree_py.drivers.opencl.discovery import find_devices
from iree_py.drivers.opencl.failures import error_for, reporting
from iree_py.drivers.opencl.programs import OpenClBuffer, OpenClExecutable, bind, memory_of, unbind
from iree_py.drivers.polling import poll
from iree_py.errors import DeviceError
from iree_py.hal.buffers import Allocator, Bytes, Span
from iree_py.hal.device import (
    Command,
    CommandBuffer,
    CopyCommand,
    Device,
    DeviceInfo,
    Executable,
    Fence,
    LaunchCommand,
)

Enqueue: TypeAlias = Callable[..., cl.Event]  # takes `wait_for`


class _Commands(CommandBuffer):
    def __init__(self, queue: cl.CommandQueue, commands: Sequence[Command]) -> None:
        self._bound: list[tuple[LaunchCommand, cl.Kernel]] = []
        self.steps = [self._step(queue, command) for command in commands]

    def _step(self, queue: cl.CommandQueue, command: Command) -> Enqueue:
        if isinstance(command, CopyCommand):
            source, destination = command.source, command.destination
            return partial(
                cl.enqueue_copy,
                queue,
                memory_of(destination.buffer),
                memory_of(source.buffer),
                byte_count=source.size,
                src_offset=source.offset,
                dst_offset=destination.offset,
            )
        kernel = bind(command)
        self._bound.append((command, kernel))
        sizes = (command.grid * command.workgroup_size,), (command.workgroup_size,)
        return partial(cl.enqueue_nd_range_kernel, queue, kernel, *sizes)

    def release(self) -> None:
        while self._bound:
            unbind(*self._bound.pop())


@dataclass(frozen=True, eq=False)
class _Fence(Fence):
    device: OpenClDevice
    event: cl.Event

    def wait(self, timeout: float | None = None) -> bool:
        with reporting("finish its work"):
            if timeout is None:
                with suppress(cl.Error):  # the event's status tells more than this error does
                    self.event.wait()
            elif not poll(lambda: self.event.command_execution_status <= 0, timeout):
                return False
            self.device.check_finished_work()
            if self.event.command_execution_status != cl.command_execution_status.COMPLETE:
                raise DeviceError(f"Waiting for {self.device.info.name} failed.")
        return True


class OpenClDevice(Device):
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        with reporting(f"open {info.name}"):
            self._context = cl.Context([find_devices()[info.index]])
            queues = [cl.CommandQueue(self._context) for _ in range(3)]
        self._kernels, self._uploads, self._downloads = queues
        # A command can fail and yet let the next one run, so the status of each must be seen.
        self._unchecked: list[list[cl.Event]] = []
        self._failure = 0
        self._lock = threading.Lock()
        create = partial(OpenClBuffer, self._context)
        self.allocator = Allocator(info.uri, create, info.memory, info.largest_allocation)

    def load(self, format: str, data: bytes) -> Executable:
        return OpenClExecutable(self._context, self.info, format, data)

    def record(self, commands: Sequence[Command]) -> CommandBuffer:
        with reporting("bind a kernel's arguments"):
            return _Commands(self._kernels, commands)

    def submit(self, commands: CommandBuffer, after: Sequence[Fence] = ()) -> Fence:
        steps = cast(_Commands, commands).steps or [partial(cl.enqueue_marker, self._kernels)]
        return self._enqueue(self._kernels, steps, after)

    def write(self, source: Bytes, destination: Span, after: Sequence[Fence] = ()) -> Fence:
        copy = partial(cl.enqueue_copy, self._uploads, memory_of(destination.buffer), source)
        step = partial(copy, dst_offset=destination.offset, is_blocking=False)
        return self._enqueue(self._uploads, [step], after)

    def read(self, source: Span, destination: Bytes, after: Sequence[Fence] = ()) -> Fence:
        copy = partial(cl.enqueue_copy, self._downloads, destination, memory_of(source.buffer))
        step = partial(copy, src_offset=source.offset, is_blocking=False)
        return self._enqueue(self._downloads, [step], after)

    def _enqueue(
        self, queue: cl.CommandQueue, steps: list[Enqueue], after: Sequence[Fence]
    ) -> Fence:
        wait_for = [fence.event for fence in after if isinstance(fence, _Fence)]
        events = []
        with reporting(f"start work on {self.info.name}"):
            try:
                for step in steps:
                    events.append(step(wait_for=wait_for))
                    wait_for = []
                queue.flush()  # or another queue could wait for ever on these events
            except BaseException:
                queue.finish()  # the caller gets no fence, and may free the buffers
                raise
        with self._lock:
            self._unchecked.append(events)
        return _Fence(self, events[-1])

    def check_finished_work(self) -> None:
        """Raise if any command has failed, ever: what it left in the buffers is undefined."""
        with self._lock:
            running = []
            for events in self._unchecked:
                if events[-1].command_execution_status > 0:
                    running.append(events)
                elif not self._failure:
                    self._failure = min(event.command_execution_status for event in events)
            self._unchecked = running
        if self._failure:
            raise error_for(
                self._failure,
                f"Work on {self.info.name} failed with status {self._failure}; its runtime may "
                "have said why on standard error. Open a new session.",
            )

    def close(self) -> None:
        for queue in (self._uploads, self._kernels, self._downloads):
            with suppress(cl.Error):
                queue.finish()
        with self._lock:
            self._unchecked = []
        super().close()
