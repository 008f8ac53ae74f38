"""Analyses and target-independent rewrites of the tile IR."""
