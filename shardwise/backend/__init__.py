"""Devices, dtypes and the buffer pool."""
