"""The GEMM kernel: its parameters, tile scheduler, operand loads, main loop and epilogue."""
