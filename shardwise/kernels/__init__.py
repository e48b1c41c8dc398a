"""Arithmetic on one rank's blocks. Nothing here knows of meshes or tensors."""
