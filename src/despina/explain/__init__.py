"""`despina explain`: what the kernels of a program become on each target, found without a GPU."""
