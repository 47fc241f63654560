"""The passes of the stream stage.

A module file holds the program as `convert_to_stream` leaves it. The other passes run when a
session opens, once each op has been placed on a device.
"""

from __future__ import annotations

from iree_py.ir.passes import Pass
from iree_py.stream.from_flow import convert_to_stream
from iree_py.stream.lifetimes import assign_lifetimes, clone_shared_state
from iree_py.stream.memory import plan_memory
from iree_py.stream.placement import place_dispatches
from iree_py.stream.transfers import await_outputs, insert_transfers

PASSES: tuple[Pass, ...] = (
    convert_to_stream,
    insert_transfers,
    clone_shared_state,  # after transfers, since a loop may take over a transferred copy
    await_outputs,
    assign_lifetimes,
    plan_memory,
)
OTHER_PASSES: tuple[Pass, ...] = (place_dispatches,)
