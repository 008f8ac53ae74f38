"""Decides when tiles move and where they live. `compiler/pipeline.py` gives the order."""
