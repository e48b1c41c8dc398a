"""shardwise: a distributed tensor runtime for Python on MPI."""

from typing import Any

from shardwise import optim, rules
from shardwise.comm.buffers import release_memory
from shardwise.comm.dtypes import bfloat16
from shardwise.comm.log import comm_log
from shardwise.comm.world import init, init_mesh, rank, world_size
from shardwise.errors import ShardwiseError
from shardwise.layout import DistAttr, Partial, ProcessMesh, Replicate, Shard, TensorSpec
from shardwise.runtime.dispatch import define_op
from shardwise.runtime.distribute import from_local, shard_tensor
from shardwise.runtime.mode import no_grad, no_implicit_comm
from shardwise.runtime.ops.creation import arange, full, ones, zeros
from shardwise.runtime.ops.elementwise import add_n
from shardwise.runtime.ops.embedding import embedding
from shardwise.runtime.ops.loss import cross_entropy
from shardwise.runtime.ops.matmul import fused_linear_param_grad_add, matmul
from shardwise.runtime.ops.moves import reshard
from shardwise.runtime.tensor import DistTensor

__version__ = "0.1.0"

__all__ = [
    "DistAttr",
    "DistTensor",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardwiseError",
    "TensorSpec",
    "add_n",
    "arange",
    "bfloat16",
    "comm_log",
    "cross_entropy",
    "define_op",
    "embedding",
    "from_local",
    "full",
    "fused_linear_param_grad_add",
    "init",
    "init_mesh",
    "matmul",
    "no_grad",
    "no_implicit_comm",
    "ones",
    "optim",
    "rank",
    "release_memory",
    "reshard",
    "rules",
    "shard_tensor",
    "world_size",
    "zeros",
]

_LAZY = {
    "random": "runtime.random",
    "nn": "nn",
    "io": "io",
    "testing": "testing",
    "linspace": "runtime.ops.creation:",
    "eye": "runtime.ops.creation:",
    "logsumexp": "runtime.ops.activations:",
    "softmax": "runtime.ops.activations:",
    "log_softmax": "runtime.ops.activations:",
    "gelu": "runtime.ops.activations:",
    "relu": "runtime.ops.activations:",
    "silu": "runtime.ops.activations:",
    "sigmoid": "runtime.ops.activations:",
    "dropout": "runtime.ops.activations:",
    "layer_norm": "runtime.ops.norms:",
    "rms_norm": "runtime.ops.norms:",
    "attention": "runtime.ops.attention:",
    "einsum": "runtime.ops.einsum:",
    "check_op": "runtime.checker:",
    "visualize": "runtime.visualize:",
    "set_fallback_limit": "runtime.ops.fallback:",
    "profile": "runtime.profiler:",
    "configure": "comm.settings:",
    "save": "io:",
    "load": "io:",
    "save_npy": "io:",
    "load_npy": "io:",
    "compile": "graph:",
    "explain": "graph:",
    "auto_shard": "graph:",
    "complete": "graph:",
    "shapes_only": "graph:",
    "annotate": "graph:",
}


def __getattr__(name: str) -> Any:
    import importlib

    if name not in _LAZY:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    module = importlib.import_module("shardwise." + _LAZY[name].rstrip(":"))
    return getattr(module, name) if _LAZY[name].endswith(":") else module
