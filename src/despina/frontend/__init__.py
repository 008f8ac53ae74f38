"""From a jit function's Python source to tile IR. Start at `lowering.py`."""
