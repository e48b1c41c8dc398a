"""Programs to run and to read: `shardwise run -n 4 -m shardwise.examples.NAME --help`."""
