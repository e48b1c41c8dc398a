"""The `shardwise` command, job scripts and the pytest plugin."""
