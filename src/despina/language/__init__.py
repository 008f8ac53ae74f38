"""The Triton language: what kernels import as `tl`."""
