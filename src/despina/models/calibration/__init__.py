"""Runs a checkpoint's model on text, one layer at a time, to round its weights well and to measure the result."""
