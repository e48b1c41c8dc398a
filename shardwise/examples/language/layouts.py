"""Every kind of parallelism for a Decoder, as tables from name patterns to placements."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardwise import ProcessMesh, Replicate, Shard, nn
from shardwise.examples.language.decoder import Decoder

INPUTS = {"dp": Shard(0), "cp": Shard(1)}

TENSOR_PARALLEL = {
    "tokens.weight": {"tp": Shard(0)},
    "head.weight": {"tp": Shard(0)},
    "*.query.weight": {"tp": Shard(1)},
    "*.key.weight": {"tp": Shard(1)},
    "*.value.weight": {"tp": Shard(1)},
    "*.output.weight": {"tp": Shard(0)},
    "*.mlp.*.weight": {"tp": Shard(1)},
    "*.mlp.down.weight": {"tp": Shard(0)},
}
TENSOR_PARALLEL_BIASES = {f"*.{layer}.bias": {"tp": Shard(0)} for layer in ("query", "key", "value", "up")}

# Between the projections, each rank has a part of the sequence; norms, dropout and residuals work on that.
SEQUENCE_PARALLEL = {
    "tokens:output": {"tp": Shard(1)},
    "*norm:output": {"tp": Replicate()},
    "*.attention:output": {"tp": Shard(1)},
    "*.mlp:output": {"tp": Shard(1)},
}


def ranks_along(mesh: ProcessMesh, dim: str) -> int:
    return mesh.size(dim) if dim in mesh.dim_names else 1


def spread(model: Decoder, *, sequence_parallel: bool = False, fully_sharded: bool = False) -> Decoder:
    """Lay out a new model on those of the dims "pp" (pipeline), "dp" (data) and "tp" (tensor) it has.

    Along a dim "cp" (context), the inputs' sequences are split; the weights lie as they do along "dp".
    """
    mesh = model.tokens.weight.mesh
    table: dict[str, Any] = {}
    if ranks_along(mesh, "pp") > 1:
        table |= _stages(model, mesh)
    if ranks_along(mesh, "tp") > 1:
        table |= TENSOR_PARALLEL
        table |= TENSOR_PARALLEL_BIASES if model.has_bias else {}
        table |= SEQUENCE_PARALLEL if sequence_parallel else {}
    nn.parallelize(model, table)
    for dim in INPUTS:
        if fully_sharded and ranks_along(mesh, dim) > 1:
            nn.fully_shard(model, dim)
    return model


def _stages(model: Decoder, mesh: ProcessMesh) -> dict[str, ProcessMesh]:
    """The first stage also computes the logits, so that a tied table never travels. It gets fewer blocks."""
    count, layers = mesh.size("pp"), len(model.blocks)
    head = model.head.weight.size / sum(param.size for param in model.blocks[0].parameters())
    first = max(0, round((layers + head) / count - head))
    table = {"*": mesh.submesh(pp=0)}
    for stage, blocks in enumerate(np.array_split(np.arange(first, layers), count - 1), 1):
        table |= {f"blocks.{block}.*": mesh.submesh(pp=stage) for block in blocks}
    return table
