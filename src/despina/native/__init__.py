"""The native back end for CPUs: the tile IR as loops over machine vectors, compiled by LLVM through llvmlite.

`program.lower` writes LLVM IR, `llvm` compiles and links it, and `launch` runs it. The interpreter defines the results.
"""
