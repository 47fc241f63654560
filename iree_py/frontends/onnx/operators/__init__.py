"""What each ONNX operator means, in the tensor dialect. Importing this fills the registry.

An operator that the standard defines as a function has no lowering here, unless its body is
slow or inexact.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
