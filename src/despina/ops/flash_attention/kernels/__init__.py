"""Attention's kernels, and the tuples in which they take their arguments."""
