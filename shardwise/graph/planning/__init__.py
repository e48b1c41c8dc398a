"""Costs and layouts from shapes alone."""
