"""A discrete-event simulation of one client on a cluster that is too large to try.

Each process serves one request at a time, in order of arrival. It leaves out Ray's own services,
which are busy when workers start, and the activations between stages, which don't share a wire.
"""

from __future__ import annotations

import heapq
import random
from dataclasses import dataclass

LINK_BYTES_A_SECOND = 1.25e9  # assumed: 10 Gbit/s Ethernet
HOP_SECONDS = 0.2e-3  # assumed: within one data centre


@dataclass(frozen=True)
class Costs:
    """Of one request. Times are seconds of CPU."""

    client: float
    coordinator: float
    stages: tuple[float, ...]
    client_bytes: int  # in the busier direction


@dataclass
class Server:
    name: str
    seconds: float
    free_at: float = 0.0


def simulate(costs: Costs, workers: int, rounds: int = 60) -> tuple[float, str]:
    """Requests a second, and the kind of server that is busiest."""
    replicas, window = workers // len(costs.stages), len(costs.stages) + 1
    shared = [
        Server("the client", costs.client),
        Server("the coordinator", costs.coordinator),
        Server("the client's network link", costs.client_bytes / LINK_BYTES_A_SECOND),
    ]
    routes = [
        [*shared, *(Server(f"the workers of stage {i}", s) for i, s in enumerate(costs.stages))]
        for _ in range(replicas)
    ]
    jitter = random.Random(0)
    # (time of arrival, replica, position on its route), for each request in flight
    events = [(0.0, replica, 0) for replica in range(replicas) for _ in range(window)]
    finished: list[float] = []
    while len(finished) < rounds * replicas * window:
        now, replica, position = heapq.heappop(events)
        if position == len(routes[replica]):
            finished.append(now)
            position = 0
        server = routes[replica][position]
        server.free_at = max(now, server.free_at) + server.seconds * jitter.uniform(0.9, 1.1)
        heapq.heappush(events, (server.free_at + HOP_SECONDS, replica, position + 1))
    steady = finished[len(finished) // 4 :]
    busiest = max(routes[0], key=lambda s: s.seconds * (replicas if s in shared else 1))
    return (len(steady) - 1) / (steady[-1] - steady[0]), busiest.name
