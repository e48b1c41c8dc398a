"""These tests change CuPy for the whole process, so only `make test-cupy` runs them."""

import os

collect_ignore_glob = [] if os.environ.get("SHARDWISE_TEST_GPU") == "dry" else ["test_*"]


def pytest_collection_modifyitems(items):
    """Compiling comes last, when the other tests have asked for their kernels."""
    items.sort(key=lambda item: item.path.parts[-2:] == ("real_cupy", "test_compile.py"))
