"""From the Python values of a launch to what the compiler and the kernel receive."""
