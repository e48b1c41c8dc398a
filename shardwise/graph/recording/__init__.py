"""Putting ops off: `sw.compile` and its recorder."""
