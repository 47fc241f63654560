"""Placement on simulated devices, against exhaustive search."""

import itertools
from dataclasses import replace

import pytest

from iree_py.stream.costs import Workload
from iree_py.stream.prediction import Predictor, memory_needed
from iree_py.stream.search import search
from tests.stream.simulated import CPU, GPU, MACHINES, PLENTY, random_program


class Problem:
    def __init__(self, seed, count, machine):
        self.devices = len(machine)
        self.workload = Workload(random_program(seed, count), {}, self.devices)
        self.predictor = Predictor(self.workload, [profile for profile, _ in machine])
        whole = memory_needed(self.workload, [0] * count, self.devices)[0]
        self.capacities = [PLENTY if part is None else int(part * whole) for _, part in machine]
        self.allowed = [range(self.devices)] * count

    def fits(self, placement):
        needed = memory_needed(self.workload, placement, self.devices)
        return all(a <= b for a, b in zip(needed, self.capacities, strict=True))

    def solve(self):
        placement = search(self.predictor, self.allowed, self.capacities)
        assert self.fits(placement)
        return self.predictor.latency(placement)

    def best_of(self, placements):
        return next(
            self.predictor.latency(placement)
            for placement in sorted(placements, key=self.predictor.latency)
            if self.fits(placement)
        )

    def best_single(self):
        return self.best_of([device] * len(self.allowed) for device in range(self.devices))

    def optimum(self):
        return self.best_of(itertools.product(*self.allowed))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
@pytest.mark.parametrize("machine", MACHINES)
def test_small_graphs_are_within_five_percent_of_the_optimum(machine, seed):
    problem = Problem(seed, 11 if len(MACHINES[machine]) == 2 else 8, MACHINES[machine])
    assert problem.solve() <= min(1.05 * problem.optimum(), problem.best_single())


@pytest.mark.parametrize("machine", MACHINES)
def test_large_graphs_beat_every_single_device(machine):
    problem = Problem(0, 600, MACHINES[machine])
    assert problem.solve() < problem.best_single()


def test_devices_that_are_each_too_small_share_a_model():
    Problem(3, 300, [(GPU, 0.37), (CPU, 0.37), (GPU, 0.37)]).solve()


def test_devices_on_the_same_cores_gain_nothing_from_each_other():
    crowded = Problem(1, 12, [(CPU, None), (CPU, None)])
    assert crowded.solve() == crowded.best_single()
    halves = Problem(1, 12, [(replace(CPU, host_share=0.5), None)] * 2)
    assert halves.solve() < 0.9 * halves.best_single()


def test_a_timeline_adds_up_as_by_hand():
    workload = Workload(random_program(0, 2), {}, 2)
    first, second = workload.tasks
    (crossing,) = (workload.flows[flow] for flow in second.reads if flow in first.writes)
    instant = replace(CPU, overhead=0, link_latency=0, link_rate=1e30)
    slow_link = replace(instant, link_latency=10, link_rate=crossing.size, host_share=0)
    predictor = Predictor(workload, [instant, slow_link])
    predictor.seconds = [[100, 0], [1000, 0]]
    assert predictor.latency([0, 0]) == 1100
    upload = 10 + workload.flows[0].size / crossing.size
    assert predictor.latency([1, 0]) == pytest.approx(upload + 11 + 1000, abs=0.01)
