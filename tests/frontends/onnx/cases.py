"""A model of one node, and the data that tests give it."""

from dataclasses import dataclass, field

import numpy as np

LOWEST, HIGHEST = -(2**63), 2**63 - 1
SPECIAL = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 1.5, -2.5, 1e-30, -80, 100], np.float32)
KINDS = {}


@dataclass
class Case:
    operator: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 21
    outputs: int = 1
    expected: list | None = None  # by the standard, where ONNX Runtime departs from it
    tolerance: float = 1e-4

    def __str__(self):
        shown = [x if x is None else x.tolist() if x.size < 9 else x.shape for x in self.inputs]
        return f"{self.operator}-{self.opset} {self.attributes} {shown}"


def kind(generate):
    KINDS[generate.__name__] = generate
    return generate


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def whole(low, high, shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def i64(*items):
    return np.array(items, np.int64)


def f32(*items):
    return np.array(items, np.float32)


def scalar(number, dtype=np.float32):
    return np.array(number, dtype)
