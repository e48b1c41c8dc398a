"""Who takes part."""

# Each contender's module and table.
CONTENDERS = {
    "shardwise": ("with_shardwise", "EAGER"),
    "compiled": ("with_shardwise", "COMPILED"),
    "unfused": ("with_shardwise", "UNFUSED"),
    "DTensor": ("with_dtensor", "DTENSOR"),
    "JAX": ("with_jax", "JAX"),
    "by hand": ("by_hand", "BY_HAND"),
    "floor": ("by_hand", "FLOOR"),
    "one rank": ("with_shardwise", "ONE_RANK"),
    "one rank a core": ("with_shardwise", "ONE_RANK_A_CORE"),
    "one rank's floor": ("by_hand", "ONE_RANK_FLOOR"),
    "NumPy": ("with_shardwise", "NUMPY"),
}
# JAX drives both cores from one process.
ON_RANK_0 = ("JAX", "one rank", "one rank's floor", "NumPy")
