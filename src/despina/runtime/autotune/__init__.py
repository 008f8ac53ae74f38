"""Choosing among a kernel's configurations by timing them."""
