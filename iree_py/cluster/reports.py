"""One plan and one timeline, from those of all the workers."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from iree_py.cluster.deployment import Report

if TYPE_CHECKING:
    from iree_py.hal.events import Event


def merge_plans(reports: Sequence[Report], weight_bytes: Sequence[int]) -> dict[str, Any]:
    """The devices and steps are those of one request's way: the first worker of each stage."""
    plan: dict[str, Any] = {"devices": [], "transfers": 0, "steps": [], "predicted_seconds": 0.0}
    for stage, workers in groupby(reports, lambda report: report.stage):
        devices, steps = len(plan["devices"]), len(plan["steps"])
        own = next(workers).result
        plan["devices"] += (device | {"stage": stage} for device in own["devices"])
        for index, step in enumerate(own["steps"]):
            after = [steps + earlier for earlier in step["after"]]
            after += [steps - 1] * (index == 0 < steps)
            plan["steps"].append(step | {"device": devices + step["device"], "after": after})
        plan["transfers"] += own["transfers"] + (stage > 0)
        plan["predicted_seconds"] += own["predicted_seconds"]
    plan["workers"] = [
        {
            "replica": report.replica,
            "stage": report.stage,
            "node": report.node,
            "address": report.address,
            "pid": report.pid,
            "weight_bytes": weight_bytes[report.stage],
            "devices": report.result["devices"],
        }
        for report in sorted(reports, key=lambda report: (report.replica, report.stage))
    ]
    return plan


def merge_timelines(reports: Sequence[Report]) -> list[Event]:
    offset = time.monotonic() - time.time()
    return [
        replace(
            event,
            lane=f"replica {report.replica}, stage {report.stage}: {event.lane}",
            start=event.start + offset,
        )
        for report in reports
        for event in report.result
    ]
