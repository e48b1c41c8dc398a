"""Settings of the whole suite."""

import importlib
import sys

import pytest

from shardwise.launch.pytest_reports import size_of

# From these sizes on, blocks take other paths: fused kernels, BLAS, pooled memory, donation.
THRESHOLDS = {
    "backend.buffers": ["POOLED_BYTES"],
    "graph.codegen.fused": ["HIDES_HALOS_FROM_POINTS"],
    "graph.passes.fusion": ["FUSED_FROM_ELEMENTS"],
    "graph.passes.schedule": ["OVERLAPPED_FROM_WORK"],
    "kernels.blas": ["MKL_FROM_MULTIPLICATIONS"],
    "kernels.registry": ["ACCELERATED_FROM_ELEMENTS"],
    "kernels.reference.differences": ["_COPIED_BELOW_BYTES"],
    "kernels.reference.products": ["_SMALL"],
    "kernels.reference.rows": ["_SPARSE_PRODUCT_FROM"],
    "ops.linalg.matmul": ["RING_FROM_BYTES"],
    "ops.indexing.gather": ["SPLIT_FROM_BYTES"],
    "runtime.call": ["OVERWRITTEN_FROM_BYTES"],
}


def pytest_addoption(parser):
    parser.addoption("--zero-thresholds", action="store_true", help="send tiny blocks the way of large ones")


def pytest_configure(config):
    if not config.getoption("--zero-thresholds"):
        return
    for home, names in THRESHOLDS.items():
        for name in names:
            assert hasattr(importlib.import_module(f"shardwise.{home}"), name), f"{home} has no {name}"
            # Also where it was imported by name. Empty blocks stay below it.
            for path, module in list(sys.modules.items()):
                if path.startswith("shardwise.") and name in vars(module):
                    setattr(module, name, 1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a multi-rank test, `make test` runs the first two cases and every third, on up to four ranks."""
    for item in items:
        size = size_of(item) or 1
        case = max(item.callspec.indices.values()) if size > 1 else 0
        if size > 4 or (case > 1 and case % 3):
            item.add_marker(pytest.mark.slow)
