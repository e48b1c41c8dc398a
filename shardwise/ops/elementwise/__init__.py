"""Ufuncs, casts, and writes in place."""
