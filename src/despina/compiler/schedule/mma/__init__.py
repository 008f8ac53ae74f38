"""Mapping dots to the tensor cores, and overlapping them with other work."""
