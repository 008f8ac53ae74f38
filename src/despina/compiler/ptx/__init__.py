"""Writes PTX from scheduled IR, with one module for each family of instructions."""
