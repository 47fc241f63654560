"""Predicts the time and the memory that a placement takes, as the executors would run it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iree_py.stream.costs import DeviceProfile, Workload

Placement: TypeAlias = Sequence[int]  # a device for each task

# Measured on two Zen 3 cores: with several devices, each has a thread that Python must hand work.
_SECONDS_TO_SHARE_A_RUN = 200e-6
_SECONDS_TO_HAND_OVER = 60e-6  # for each transfer


@dataclass(frozen=True)
class Step:
    """A task, or else the transfer of a flow, in the predicted timeline."""

    task: int
    flow: int | None
    device: int
    start: float
    seconds: float


class Predictor:
    """`seconds[task][device]` may be overwritten with times that were measured."""

    def __init__(self, workload: Workload, profiles: Sequence[DeviceProfile]) -> None:
        self.workload = workload
        self.profiles = profiles
        self.seconds = [[workload.seconds(task, p) for p in profiles] for task in workload.tasks]
        self._copies = [[p.copy_seconds(flow.size) for p in profiles] for flow in workload.flows]
        # Devices that together want more than all the host's cores take turns.
        is_crowded = sum(profile.host_share for profile in profiles) > 1.001
        on_host = [index for index, profile in enumerate(profiles) if profile.host_share]
        self.queues = [
            on_host[0] if is_crowded and i in on_host else i for i in range(len(profiles))
        ]
        self._downloads = [
            (flow.writer, index)
            for index, flow in enumerate(workload.flows)
            if flow.is_output and flow.crosses_link and flow.writer is not None
        ]

    def transfer_seconds(self, flow: int, source: int | None, device: int) -> tuple[float, float]:
        """The time to reach the host, and then the time for which the receiver is busy."""
        copies = self._copies[flow]
        if source is None:
            return 0.0, copies[device] if self.workload.flows[flow].crosses_link else 0.0
        return copies[source] + _SECONDS_TO_HAND_OVER, copies[device]

    def latency(self, placement: Placement, steps: list[Step] | None = None) -> float:
        """Each device does its tasks in program order, and before each receives what it lacks."""
        used = set(placement) or {0}
        overhead = max(self.profiles[device].overhead for device in used)
        is_in_place = len(used) == 1 and self.profiles[min(used)].is_host
        flows, seconds, queues = self.workload.flows, self.seconds, self.queues
        free = [0.0] * len(self.profiles)
        done = [0.0] * len(placement)
        received: set[tuple[int, int]] = set()
        for index, task in enumerate(self.workload.tasks):
            device = placement[index]
            now = free[queues[device]]
            for flow in task.reads:
                writer = flows[flow].writer
                source = None if writer is None else placement[writer]
                if source == device or is_in_place or (flow, device) in received:
                    continue
                received.add((flow, device))
                away, busy = self.transfer_seconds(flow, source, device)
                if writer is not None:
                    now = max(now, done[writer] + away)
                    if steps is not None:
                        steps.append(Step(index, flow, device, now - away, away + busy))
                now += busy
            if steps is not None:
                steps.append(Step(index, None, device, now, seconds[index][device]))
            done[index] = free[queues[device]] = now + seconds[index][device]
        for writer, flow in () if is_in_place else self._downloads:
            free[queues[placement[writer]]] += self._copies[flow][placement[writer]]
        return max(free) + overhead + (_SECONDS_TO_SHARE_A_RUN if len(used) > 1 else 0)


def memory_needed(workload: Workload, placement: Placement, devices: int) -> list[int]:
    """About the most bytes that each device holds at once. The memory plan has the last word."""
    weights: list[dict[Hashable, int]] = [{} for _ in range(devices)]
    ends, live, peak, staging = ([0] * devices for _ in range(4))  # `ends`: inputs and outputs
    holders: dict[int, list[int]] = {}
    flows = workload.flows
    for index, task in enumerate(workload.tasks):
        device = placement[index]
        needs = task.needs[device]
        assert needs is not None
        weights[device].update(needs.weights)
        touched = task.reads + task.writes
        for number in touched:
            flow, where = flows[number], holders.setdefault(number, [])
            if device not in where:
                where.append(device)
                stays = flow.writer is None or (flow.is_output and flow.writer == index)
                (ends if stays else live)[device] += flow.size
        peak[device] = max(peak[device], live[device] + needs.scratch + task.inner_bytes)
        staging[device] = max(staging[device], needs.staging)
        for number in touched:
            flow = flows[number]
            if flow.writer is not None and (not flow.readers or flow.readers[-1] == index):
                for holder in holders[number][flow.is_output :]:
                    live[holder] -= flow.size
    return [
        sum(weights[device].values()) + max(staging[device], ends[device] + peak[device])
        for device in range(devices)
    ]
