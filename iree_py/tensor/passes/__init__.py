"""The passes of the tensor dialect, one to a file. `iree_py.tensor.pipeline` orders them."""
