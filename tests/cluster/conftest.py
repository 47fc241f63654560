import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import iree_py

WIDTH = 64


class Chain:
    """A table lookup, four dense layers, and a last lookup: either end can meet a bad index."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.weights = {f"w{i}": random.standard_normal((WIDTH, WIDTH), "f4") / 8 for i in range(5)}
        model = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            chain (int64[n] ids, int64[k] rows) => (float[k, {WIDTH}] y) {{
                x0 = Gather(w0, ids)
                {" ".join(f"p{i} = MatMul(x{i - 1}, w{i}) x{i} = Tanh(p{i})" for i in range(1, 5))}
                y = Gather(x4, rows)
            }}
        """)
        model.graph.initializer.extend(
            map(numpy_helper.from_array, self.weights.values(), self.weights)
        )
        self.module = iree_py.compile(model)

    def request(self, number):
        """Requests that are near each other have different answers and shapes."""
        ids = (number + np.arange(1 + number % 5)) % WIDTH
        return {"ids": ids, "rows": np.arange(len(ids))[::-1]}

    def check(self, number, outputs):
        request = self.request(number)
        x = self.weights["w0"][request["ids"]]
        for i in range(1, 5):
            x = np.tanh(x @ self.weights[f"w{i}"])
        np.testing.assert_allclose(outputs["y"], x[request["rows"]], atol=1e-5, strict=True)


@pytest.fixture(scope="session")
def chain():
    return Chain()


@pytest.fixture(scope="session")
def chain_file(chain, tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "chain.irpy"
    chain.module.save(path)
    return path
