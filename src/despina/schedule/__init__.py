"""Decides where tiles live and when they move: rings, roles, layouts, shared memory and barriers."""
