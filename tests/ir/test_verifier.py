"""Each test breaks a valid module in the way that a faulty pass might."""

import pytest

from iree_py.element_types import F32
from iree_py.ir import dims
from iree_py.ir.core import Op
from iree_py.ir.parser import parse_module
from iree_py.ir.types import TensorType
from iree_py.ir.verifier import VerificationError, verify

TEXT = """
func.func @main(%x: tensor<?xf32, ["n"]>, %go: tensor<i1>, %count: tensor<i64>) {
  control.read_dim %count {defines = ["k"]}
  %i = tensor.iota {size = #dim<"k">}
  %y = control.if %go ({
    %minus = tensor.map %x {function = "neg"} loc("minus")
    control.yield %minus
  }, {
    control.yield %x
  }) : tensor<?xf32, ["n"]>
  %z = tensor.cast %y {to = f16}
  return %z, %i
}
"""


class Ops:
    def __init__(self):
        self.module = parse_module(TEXT)
        self.body = self.module.main.regions[0]
        self.read, self.iota, self.branch, self.cast, self.end = self.body.ops
        self.minus = self.branch.regions[0].first


FAULTS = {
    "an operand is not defined": [
        lambda ops: ops.body.insert(ops.cast, ops.branch),
        lambda ops: ops.cast.set_operands([ops.minus.result]),
        lambda ops: ops.branch.erase(),
    ],
    "every symbol must be defined before it is used; got k": [
        lambda ops: ops.body.insert(ops.iota, ops.read),
        lambda ops: ops.branch.regions[0].insert(ops.read, ops.minus),
    ],
    "the result must be": [lambda ops: ops.cast.attributes.update(to=F32)],
    "must fit": [lambda ops: ops.cast.attributes.clear()],
    "must end with func.return": [lambda ops: ops.end.erase()],
    "must end its region": [lambda ops: ops.body.insert(Op("control.yield"), ops.cast)],
    "needs 2 regions": [lambda ops: setattr(ops.branch, "regions", ops.branch.regions[:1])],
    "must have its result's type": [
        lambda ops: setattr(ops.branch.result, "type", TensorType((dims.symbol("k"),), F32))
    ],
    "tensor.map at node 'minus': the function must be a known one": [
        lambda ops: ops.minus.attributes.update(function="negate")
    ],
}


@pytest.mark.parametrize(
    ("message", "fault"), [(message, f) for message, faults in FAULTS.items() for f in faults]
)
def test_a_fault_is_found(message, fault):
    ops = Ops()
    fault(ops)
    with pytest.raises(VerificationError, match=message):
        verify(ops.module)
