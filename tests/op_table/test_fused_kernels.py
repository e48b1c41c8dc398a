"""The table's network rows in float32, which is what the fused kernels take, against float64's results."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels import registry
from tests.op_table.harness import Row, all_rows, check_row, real
from tests.op_table.rows_networks import attention

pytestmark = [pytest.mark.slow, pytest.mark.ranks(3)]

# The fused loop wants six queries on a rank.
LONG_ATTENTION = Row(
    "attention",
    lambda q, k, v: sw.attention(q, k, v, causal=True),
    real(2, 4, 17, 2),
    real(2, 2, 19, 2, seed=1),
    real(2, 2, 19, 1, seed=2),
    reference=attention,
)

# Each row, and the fused kernels that it must reach.
KERNELS = {
    **{f"networks: {name}": f"{name} {name}_gradient" for name in ("gelu", "silu", "sigmoid")},
    **{f"networks: {name}": f"{name} {name}_gradient" for name in ("softmax", "log_softmax")},
    "networks: relu": "relu_gradient",
    "networks: dropout": "drop bernoulli",
    "networks: layer_norm": "normalize normalize_gradient",
    "networks: layer_norm over two axes": "normalize normalize_gradient",
    "networks: rms_norm": "normalize normalize_gradient",
    "products: add_n": "sum_arrays",
    "products: embedding": "look_up add_to_rows",
    "products: embedding with padding": "look_up add_to_rows",
    "products: cross_entropy": "row_maxima row_terms logits_gradient",
    "training: sgd": "sgd",
    "training: adamw": "adamw",
    "attention": "attend attend_gradient",
}


def in_float32(row):
    def narrow(array):
        return np.asarray(array, np.float32 if np.asarray(array).dtype == np.float64 else None)

    arguments = map(narrow, row.arguments)
    single = Row(row.name, row.function, *arguments, gradient=row.differentiated, tolerance=2e-4)
    single.expected = list(map(narrow, row.expected))
    single.gradients = {position: narrow(gradient) for position, gradient in row.gradients.items()}
    return single


@pytest.mark.parametrize("name", KERNELS)
def test_row_in_float32(name, monkeypatch):
    reached, find = set(), registry._twin

    def find_and_note(plain, device):
        def kernel(*blocks, **attrs):
            if (result := twin(*blocks, **attrs)) is not NotImplemented:
                reached.add(plain.__name__)
            return result

        return (twin := find(plain, device)) and kernel

    monkeypatch.setattr(registry, "ACCELERATED_FROM_ELEMENTS", 1)
    monkeypatch.setattr(registry, "_twin", find_and_note)
    check_row(in_float32(LONG_ATTENTION if name == "attention" else all_rows()[name]))
    assert reached >= set(KERNELS[name].split())
