"""Rewrites of the tile IR that do not depend on where data lives."""
