"""Rewrites that keep a program's values."""
