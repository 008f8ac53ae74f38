"""Benchmarks on the user's own card: Despina beside Triton and the libraries that PyTorch calls."""
