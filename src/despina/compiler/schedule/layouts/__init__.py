"""Choosing which thread holds which element of each tile."""
