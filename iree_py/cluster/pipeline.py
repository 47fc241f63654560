"""Sending each request through the least loaded worker of each stage, and again if one dies."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from ray.exceptions import RayError

from iree_py.cluster.deployment import Arrays, Deployment, Job, Report
from iree_py.cluster.ray_errors import root_cause, summary
from iree_py.cluster.slots import Slot
from iree_py.errors import ClusterError, DeadlineError, Error

_NOTICE_SECONDS = 0.25  # for a slot to learn of the death that a request has just met
_STOP_SECONDS = 0.25  # between messages that tell workers to stop a cancelled request
_REPORT_PATIENCE = 20.0  # seconds that a report waits for a lost worker's replacement


class WorkerLost(Exception):
    """The request was not at fault, as far as can be told."""


class Pipeline:
    """Any worker of a stage may follow any of the one before, so a loss idles no other worker."""

    def __init__(self, deployment: Deployment) -> None:
        self._cluster, self._window = deployment.cluster, deployment.window
        self._output_names = deployment.output_names
        self._changed = asyncio.Event()
        self._queue = asyncio.Lock()  # it is fair, so requests start in the order that they came
        self._tickets = itertools.count()  # by which a worker knows the call to stop
        # Open for this process's life, so that replacements outlast a cleaner of temporary files.
        paths = {each.file for each in deployment.assignments}
        files = {path: os.open(path, os.O_RDONLY) for path in paths}
        self._slots = [
            Slot(each, files[each.file], self._window, self._changed)
            for each in deployment.assignments
        ]
        self._stages = [
            [slot for slot in self._slots if slot.assignment.stage == stage]
            for stage in range(1 + max(each.stage for each in deployment.assignments))
        ]

    async def start(self) -> None:
        await asyncio.gather(*(slot.start(self._cluster.timeout) for slot in self._slots))
        # The event loop holds a task only weakly.
        self._supervisors = [asyncio.create_task(slot.supervise()) for slot in self._slots]

    def stop(self) -> None:
        for slot in self._slots:
            slot.stop()

    async def run(self, job: Job) -> Arrays:
        try:
            async with asyncio.timeout_at(job.deadline):
                return (await self._run_with_retries(job))[1]
        except TimeoutError:
            raise DeadlineError("The request ran past its timeout on the cluster.") from None

    async def report(self, method: str, inputs: Arrays | None) -> list[Report]:
        """Call `explain` or `profile` on every live worker, with its own stage's inputs."""
        patience = min(self._cluster.timeout, _REPORT_PATIENCE)
        for _ in range(self._cluster.retries + 1):
            while any(0 < slot.seconds_down() < patience for slot in self._slots):
                await asyncio.sleep(0.1)
            parcels: list[Any] = []
            if inputs is not None and len(self._stages) > 1:
                parcels, _ = await self._run_with_retries(Job(inputs))
            try:
                return await self._ask(method, inputs, parcels)
            except WorkerLost:
                await asyncio.sleep(_NOTICE_SECONDS)
        raise ClusterError(f"Workers kept dying during `{method}`.")

    async def _ask(self, method: str, inputs: Arrays | None, parcels: list[Any]) -> list[Report]:
        reports: list[Report] = []
        for stage in self._stages:  # one after another, so that a timeline reads like a run
            ready = [slot for slot in stage if slot.is_ready]
            own, sent = (None, []) if inputs is None else _share(stage[0], inputs, parcels)
            ticket = next(self._tickets)
            calls = [getattr(slot.actor, method).remote(ticket, own, *sent) for slot in ready]
            work = asyncio.gather(*calls, return_exceptions=True)
            reports += map(Slot.report, ready, await _results(work, ready, ticket))
        return reports

    async def _run_with_retries(self, job: Job) -> tuple[list[Any], Arrays]:
        tries = self._cluster.retries + 1
        for attempt in range(1, tries + 1):
            # A request that crashes workers takes its neighbours along, so a last try goes alone.
            weight = self._window if attempt == tries > 1 else 1
            try:
                return await self._attempt(job, weight)
            except WorkerLost as loss:
                reason = str(loss)
            await asyncio.sleep(_NOTICE_SECONDS)
        raise ClusterError(f"The request lost its worker {tries} times, and was given up: {reason}")

    async def _attempt(self, job: Job, weight: int) -> tuple[list[Any], Arrays]:
        """What each stage sent on, and the model's outputs."""
        route = await self._wait_for_route(weight)
        timeout = None if job.deadline is None else max(job.deadline - time.monotonic(), 1e-3)
        parcels: list[Any] = []
        outputs = []
        ticket = next(self._tickets)
        for slot in route:
            own, sent = _share(slot, job.inputs, parcels)
            parcel, output = slot.actor.run.remote(ticket, own, timeout, job.allowance, *sent)
            parcels.append(parcel)
            outputs.append(output)
        self._add_load(route, weight)
        work = asyncio.gather(*outputs, return_exceptions=True)
        # The workers take a moment to stop a cancelled request, and it counts until they have.
        work.add_done_callback(lambda _: self._add_load(route, -weight))
        by_name = ChainMap(*await _results(work, route, ticket))
        # Ray's arrays are read-only, and a pickle would keep them so.
        return parcels, {name: np.require(by_name[name], None, "W") for name in self._output_names}

    def _add_load(self, route: Sequence[Slot], weight: int) -> None:
        for slot in route:
            slot.load += weight
        self._changed.set()

    async def _wait_for_route(self, weight: int) -> list[Slot]:
        async with self._queue:
            while True:
                route = [self._least_loaded(stage) for stage in self._stages]
                if all(slot.is_ready and slot.load + weight <= self._window for slot in route):
                    return route
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.5):  # to look at the time again
                        await self._changed.wait()

    def _least_loaded(self, stage: Sequence[Slot]) -> Slot:
        best = min(stage, key=lambda slot: (not slot.is_ready, slot.load))
        timeout = self._cluster.timeout
        if all(slot.seconds_down() > timeout and not slot.is_loading for slot in stage):
            raise ClusterError(
                f"Stage {best.assignment.stage} has had no worker for over {timeout:g} s. "
                + best.trouble
            )
        return best


def _share(slot: Slot, inputs: Arrays, parcels: Sequence[Any]) -> tuple[Arrays, list[Any]]:
    """A stage's part of the request's inputs, and of what the earlier stages sent."""
    wiring = slot.assignment.wiring
    return {name: inputs[name] for name in wiring.inputs}, [parcels[i] for i in wiring.sources]


async def _results(
    work: asyncio.Future[list[Any]], slots: Sequence[Slot], ticket: int
) -> list[Any]:
    """Wait for the calls that were made with `ticket`. If that is cancelled, stop them."""
    actors = [slot.actor for slot in slots]

    def stop() -> None:
        """Again and again, since a call may reach its worker later than the word to stop it."""
        if not work.done():
            for actor in actors:
                actor.stop.remote(ticket)
            work.get_loop().call_later(_STOP_SECONDS, stop)

    try:
        return _checked(await asyncio.shield(work))
    finally:
        stop()


def _checked(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, BaseException):
            cause = root_cause(result)
            if isinstance(cause, Error):
                raise cause from None
            if isinstance(cause, RayError):
                raise WorkerLost(summary(cause))
            raise ClusterError(f"A worker failed with {type(cause).__name__}: {summary(cause)}")
    return results
