"""From tile IR to PTX. Start at `pipeline.py`, which lists the passes."""
