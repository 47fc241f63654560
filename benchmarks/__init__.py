"""Commands that measure iree-py. Run each from the checkout, as `python -m benchmarks.NAME`."""
