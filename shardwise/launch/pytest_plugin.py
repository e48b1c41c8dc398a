"""Runs tests on several MPI ranks."""
