"""The kernels of a matrix product."""
