"""Who takes part."""

# Each contender's module and table.
CONTENDERS = {
    "shardwise": ("with_shardwise", "EAGER"),
    "compiled": ("with_shardwise", "COMPILED"),
    "with from_local": ("with_shardwise", "FROM_LOCAL"),
    "unfused": ("with_shardwise", "UNFUSED"),
    "DTensor": ("with_dtensor", "DTENSOR"),
    "JAX": ("with_jax", "JAX"),
    "by hand": ("by_hand", "BY_HAND"),
    "floor": ("by_hand", "FLOOR"),
    "one rank": ("with_shardwise", "ONE_RANK"),
    "one rank's floor": ("by_hand", "ONE_RANK_FLOOR"),
    "NumPy": ("with_shardwise", "NUMPY"),
    "shardwise.numpy": ("drop_in", "ARRAYS"),
    "DistTensor": ("drop_in", "TENSORS"),
}
ON_RANK_0 = ("JAX", "one rank", "one rank's floor", "NumPy")
# JAX drives both cores from one process, so rank 1 sleeps meanwhile. For the others it polls: a virtual
# core that has slept can be a fifth slower for seconds, which the next contenders would pay for.
NEEDS_ALL_CORES = ("JAX",)
