"""Every kernel in plain array code, which runs on any device and defines its result."""
