"""Passes tensors between PyTorch and NumPy without copying them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from iree_py.element_types import BF16, ElementType
from iree_py.errors import CompileError


def element_type(dtype: torch.dtype) -> ElementType:
    name = str(dtype).removeprefix("torch.")
    for element in ElementType:
        if element.numpy_name == name:
            return element
    raise CompileError(f"tensors of {dtype} are not supported")


def torch_type(element: ElementType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, element.numpy_name)
    return dtype


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype is torch.bfloat16:  # which PyTorch won't hand to NumPy
        return to_array(tensor.detach().view(torch.int16)).view(BF16.dtype)
    array: NDArray[Any] = tensor.numpy(force=True)
    return array


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == BF16.numpy_name:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
