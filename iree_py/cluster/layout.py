"""How many replicas and stages to run, where to cut, and what each worker reserves."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from iree_py.cluster.claims import Demand
from iree_py.cluster.cuts import Chain
from iree_py.cluster.deployment import Survey
from iree_py.configuration import Cluster
from iree_py.errors import ClusterError, ConfigError, OutOfMemoryError

# Without `plan_for`, a stage is filled only this far, which leaves room for requests.
_FULLEST_UNPLANNED = 0.9


@dataclass(frozen=True)
class Layout:
    replicas: int
    bounds: Sequence[tuple[int, int]]  # the first task and the end of each stage
    memory: Sequence[int]  # bytes that each stage needs

    @property
    def workers(self) -> int:
        return self.replicas * len(self.bounds)


def choose_layout(
    chain: Chain, cluster: Cluster, demand: Demand, survey: Survey, *, is_planned: bool
) -> Layout:
    replicas = 1 if cluster.replicas == "fill" else cluster.replicas
    most_stages = max(chain.length, 1)
    if (cluster.stages or 1) > most_stages:
        raise ConfigError(
            f"The model has {chain.length} dispatches to share out, so it can't be cut into "
            f"{cluster.stages} stages."
        )
    demand.require_room(survey, replicas, cluster.stages or 1)
    most = cluster.stages or min(most_stages, demand.room(survey.nodes) // replicas)
    counts = range(cluster.stages or 1, most + 1)
    for fullness, stages in itertools.product(
        [1] if is_planned else [_FULLEST_UNPLANNED, 1], counts
    ):
        budget = fullness * demand.memory_each(survey, replicas * stages)
        could_fit = chain.largest_task() <= budget and chain.memory() <= budget * stages
        if could_fit and (bounds := chain.cut(stages, budget)):
            break
    else:
        raise _refusal(chain, cluster, most, demand.memory_each(survey, replicas * most))
    memory = [chain.memory(*stage) for stage in bounds]
    if cluster.replicas == "fill":
        room = min(demand.room(survey.nodes), demand.room([survey.free]))
        replicas = max(room // stages, 1)
        while replicas > 1 and demand.memory_each(survey, replicas * stages) < max(memory):
            replicas -= 1
    return Layout(replicas, bounds, memory)


def _refusal(chain: Chain, cluster: Cluster, stages: int, budget: int) -> Exception:
    each = f"a worker can have {budget:,}"
    if chain.largest_task() > budget:
        return OutOfMemoryError(
            f"One dispatch of the model needs {chain.largest_task():,} bytes, and {each}. No "
            "number of stages can help: raise `memory=`, or use larger nodes."
        )
    need = f"The model needs about {chain.memory():,} bytes, and {each}"
    if cluster.stages:
        return OutOfMemoryError(
            f"{need}, so it doesn't fit in {stages} stages. Ask for more, or leave `stages` unset."
        )
    return ClusterError(
        f"The cluster is too small. {need}, so it doesn't fit in the {stages} stages that there is "
        "room for. Add nodes, or raise `memory=`."
    )
