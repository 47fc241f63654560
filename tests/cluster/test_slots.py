"""Replacing a worker. No Ray is started."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from ray.exceptions import RayError

from iree_py.cluster.slots import Slot


def test_the_supervisor_tries_again_after_any_error():
    slot = Slot(Mock(), -1, 1, asyncio.Event())
    slot.actor, slot.stop = Mock(**{"watch.remote.side_effect": RayError}), Mock()
    slot.start = AsyncMock(side_effect=[OSError("no disk"), asyncio.CancelledError])
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(slot.supervise())
    assert "no disk" in slot.trouble
