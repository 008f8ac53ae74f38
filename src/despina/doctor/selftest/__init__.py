"""`despina doctor --selftest`: the compiler's hardware paths and the operators, checked numerically on one GPU.

`session` starts a `worker` for each check of `paths` and `operators`, and `bisection` looks for a way around failures.
"""
