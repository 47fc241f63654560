"""The ONNX front end. `importer` walks the graph; `operators` says what each node means."""

from iree_py.frontends.onnx.importer import import_model

__all__ = ["import_model"]
