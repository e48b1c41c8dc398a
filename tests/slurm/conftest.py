"""These tests submit and cancel jobs, so they run only beside the private cluster of `make test-slurm`."""

import os

collect_ignore_glob = [] if os.environ.get("SLURM_CONF") == "/run/shardwise-tests/slurm.conf" else ["test_*"]
