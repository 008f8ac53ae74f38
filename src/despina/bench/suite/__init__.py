"""The benchmark suite: ordinary kernels, run by whichever compiler answers to `import triton`, beside PyTorch."""
