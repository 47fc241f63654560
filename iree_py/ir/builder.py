"""Creates ops at an insertion point."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from iree_py.ir.attributes import Attribute
from iree_py.ir.core import UNKNOWN, Location, Op, Region, Value
from iree_py.ir.dialects import definition
from iree_py.ir.types import Type


class OpBuilder:
    """Inserts into `region`, before the op `before` or at the end. New ops get `location`."""

    def __init__(
        self, region: Region, before: Op | None = None, location: Location = UNKNOWN
    ) -> None:
        self.region = region
        self.before = before
        self.location = location

    def move_before(self, op: Op) -> None:
        """Insert just before `op` from now on, on behalf of the same source node."""
        assert op.parent is not None
        self.region, self.before, self.location = op.parent, op, op.location

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Append to `region` within the block."""
        saved = self.region, self.before
        self.region, self.before = region, None
        try:
            yield
        finally:
            self.region, self.before = saved

    def op(
        self,
        name: str,
        operands: Iterable[Value] = (),
        result_types: Iterable[Type] = (),
        regions: Iterable[Region] = (),
        /,
        **attributes: Attribute,
    ) -> Op:
        op = Op(name, operands, result_types, attributes, regions, self.location)
        return self.region.insert(op, self.before)

    def pure(self, name: str, operands: Sequence[Value] = (), /, **attributes: Attribute) -> Value:
        """Create an op that was declared with `pure_op`, and return its result."""
        return self.op(
            name, operands, [infer_type(name, operands, attributes)], **attributes
        ).result


def infer_type(name: str, operands: Sequence[Value], attributes: dict[str, Attribute]) -> Type:
    infer = definition(name).infer
    assert infer is not None, f"{name} doesn't infer its type"
    return infer(*(value.type for value in operands), **attributes)
