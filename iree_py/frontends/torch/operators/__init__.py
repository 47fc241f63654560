"""What each ATen operator means. Importing this fills the registry."""

from iree_py.frontends.torch.operators import (  # noqa: F401
    attention,
    control,
    elementwise,
    images,
    indexing,
    layers,
    reductions,
    shapes,
)
