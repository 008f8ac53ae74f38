"""Shared memory, registers and barriers."""
