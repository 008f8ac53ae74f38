"""Decides where tiles live and when they move. Start at `plan.py`."""
