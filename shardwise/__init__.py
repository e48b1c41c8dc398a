"""shardwise: a distributed tensor runtime for Python on MPI."""

from shardwise import io, nn, optim, rules, testing
from shardwise.backend.buffers import release_memory
from shardwise.backend.dtypes import bfloat16
from shardwise.comm.settings import configure
from shardwise.comm.world import init, init_mesh, rank, world_size
from shardwise.errors import FallbackWarning, ShardwiseError
from shardwise.graph import annotate, auto_shard, compile, complete, explain, shapes_only
from shardwise.io import load, load_npy, save, save_npy
from shardwise.layout import DistAttr, Partial, ProcessMesh, Replicate, Shard, TensorSpec
from shardwise.ops import random
from shardwise.ops.checker import check_op
from shardwise.ops.creation import arange, eye, full, linspace, ones, zeros
from shardwise.ops.elementwise.ufuncs import add_n
from shardwise.ops.fallback import set_fallback_limit
from shardwise.ops.indexing.topk import topk
from shardwise.ops.linalg.einsum import einsum
from shardwise.ops.linalg.matmul import fused_linear_param_grad_add, matmul
from shardwise.ops.nn.activations import (
    dropout,
    gelu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    silu,
    softmax,
)
from shardwise.ops.nn.attention import attention
from shardwise.ops.nn.bags import embedding_bag
from shardwise.ops.nn.embedding import embedding
from shardwise.ops.nn.loss import cross_entropy
from shardwise.ops.nn.norms import layer_norm, rms_norm
from shardwise.runtime.dispatch import define_op
from shardwise.runtime.distribute import from_local, shard_tensor
from shardwise.runtime.mode import comm_log, no_grad, no_implicit_comm
from shardwise.runtime.moves import reshard
from shardwise.runtime.per_rank import all_to_all
from shardwise.runtime.profiler import profile
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.visualize import visualize
from shardwise.runtime.wrappers import taking_wrappers as _taking_wrappers

__version__ = "0.1.0"

__all__ = [
    "DistAttr",
    "DistTensor",
    "FallbackWarning",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardwiseError",
    "TensorSpec",
    "add_n",
    "all_to_all",
    "annotate",
    "arange",
    "attention",
    "auto_shard",
    "bfloat16",
    "check_op",
    "comm_log",
    "compile",
    "complete",
    "configure",
    "cross_entropy",
    "define_op",
    "dropout",
    "einsum",
    "embedding",
    "embedding_bag",
    "explain",
    "eye",
    "from_local",
    "full",
    "fused_linear_param_grad_add",
    "gelu",
    "init",
    "init_mesh",
    "io",
    "layer_norm",
    "linspace",
    "load",
    "load_npy",
    "log_softmax",
    "logsumexp",
    "matmul",
    "nn",
    "no_grad",
    "no_implicit_comm",
    "ones",
    "optim",
    "profile",
    "random",
    "rank",
    "release_memory",
    "relu",
    "reshard",
    "rms_norm",
    "rules",
    "save",
    "save_npy",
    "set_fallback_limit",
    "shapes_only",
    "shard_tensor",
    "sigmoid",
    "silu",
    "softmax",
    "testing",
    "topk",
    "visualize",
    "world_size",
    "zeros",
]

# The functions of tensors also take the arrays of `shardwise.numpy`.
_OF_TENSORS = (
    "ops.elementwise",
    "ops.indexing",
    "ops.linalg",
    "ops.nn",
    "runtime.moves",
    "runtime.visualize",
)
for _name in __all__:
    _home = getattr(globals()[_name], "__module__", "").removeprefix("shardwise.")
    if _name.islower() and (_home.startswith(_OF_TENSORS) or _name in ("annotate", "save", "save_npy")):
        globals()[_name] = _taking_wrappers(globals()[_name])
