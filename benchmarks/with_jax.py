"""JAX on two host devices: whole steps under jit, with donated buffers."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import programs, works
from benchmarks.timing import Trial

DEVICES = 2
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", DEVICES)
mesh = Mesh(np.array(jax.devices()), ("x",))
AXES = {"R": None, "S0": 0, "S1": 1}


def sharding(axis: int | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "x"))


def spread(array, axis: int | None = None):
    return jax.device_put(array, sharding(axis))


def finished(function, *arguments, **options) -> Trial:
    compiled = jax.jit(function, **options)
    return Trial(
        lambda: jax.block_until_ready(compiled(*arguments)), lambda result: jax.tree.leaves(result)[0]
    )


def small(product: bool) -> Trial:
    x, y, w = map(spread, works.small_operands(), (0, 0, None))
    return finished(jnp.matmul, x, w) if product else finished(jnp.add, x, y)


def reshard(shape, source: str, target: str) -> Trial:
    if source != "P":
        return finished(lambda x: x, spread(works.normal(*shape), 0), out_shardings=sharding(AXES[target]))
    terms = spread(np.concatenate([works.normal(*shape, seed=device) for device in range(DEVICES)]), 0)
    reduce = jax.lax.psum if target == "R" else partial(jax.lax.psum_scatter, tiled=True)
    specs = {"in_specs": sharding(0).spec, "out_specs": sharding(AXES[target]).spec}
    return finished(jax.shard_map(lambda term: reduce(term, "x"), mesh=mesh, **specs), terms)


def padded_table(table):
    """JAX only splits evenly."""
    return spread(np.pad(table, ((0, -len(table) % DEVICES), (0, 0))), 0)


def look_up() -> Trial:
    table, ids = padded_table(works.normal(works.VOCABULARY, works.WIDTH)), spread(works.ids(512))
    return finished(lambda table, ids: table[ids], table, ids, out_shardings=sharding(None))


def mlp(w, x):
    return jax.nn.gelu(x @ w["w_in"] + w["b_in"]) @ w["w_out"] + w["b_out"]


def norm(x, scale, shift):
    return jax.nn.standardize(x, epsilon=1e-5) * scale + shift


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def block(w, x, attend=attend):
    qkv = jnp.einsum("bsd,dthe->bsthe", norm(x, w["scale1"], w["shift1"]), w["w_qkv"]) + w.get("b_qkv", 0)
    x = x + jnp.einsum("bshe,hed->bsd", attend(*jnp.unstack(qkv, axis=2)), w["w_proj"]) + w.get("b_proj", 0)
    return x + mlp(w, norm(x, w["scale2"], w["shift2"]))


def tensor_parallel(weights: dict) -> dict:
    axes = {"b_qkv": 1, **{name: axis for name, (_, axis) in works.BLOCK_WEIGHTS.items()}}
    return {name: spread(w, axes.get(name)) for name, w in weights.items()}


def layer(function, table: dict) -> Trial:
    def step(w, x, g):
        out, backward = jax.vjp(function, w, x)
        return *backward(g)[::-1], out

    return finished(step, tensor_parallel(works.weights(table)), *map(spread, works.activations()))


def training(loss_of, weights, batch, pick) -> Trial:
    """AdamW with torch's defaults. `pick` chooses what to compare from the new weights and the loss."""

    def update(state, batch):
        w, mean, square, count = state
        loss, g = jax.value_and_grad(loss_of)(w, *batch)
        count, rate = count + 1, works.LEARNING_RATE
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, g)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, g)

        def moved(w, m, v):
            return w * (1 - rate * 0.01) - rate * m / (1 - 0.9**count) / (
                jnp.sqrt(v / (1 - 0.999**count)) + 1e-8
            )

        return (jax.tree.map(moved, w, mean, square), mean, square, count), loss

    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), spread(np.float32(0)))
    layouts = (jax.tree.map(lambda x: x.sharding, state), None)
    update = jax.jit(update, donate_argnums=0, out_shardings=layouts)

    def step():
        nonlocal state
        state, loss = jax.block_until_ready(update(state, batch))
        return pick(state[0], loss)

    return Trial(step, np.array)


def data_parallel() -> Trial:
    weights = jax.tree.map(spread, works.weights(works.MLP_WEIGHTS))
    batch = [spread(array, 0) for array in works.activations()]
    return training(lambda w, x, y: jnp.mean((mlp(w, x) - y) ** 2), weights, batch, lambda w, _: w["b_in"])


def add_n() -> Trial:
    return finished(works.summed, [spread(term, 0) for term in works.add_n_terms()])


def accumulate() -> Trial:
    x, dout = map(spread, works.accumulation_operands(), (None, 1))
    total = spread(np.zeros((works.WIDTH, works.HIDDEN), np.float32), 1)
    add = jax.jit(lambda total, x, dout: total + x.T @ dout, donate_argnums=0)

    def step():
        nonlocal total
        total = add(total, x, dout).block_until_ready()
        return total

    return Trial(step, np.array)


def gpt2_weights() -> dict:
    w = works.model_weights()
    rest = {name: spread(w[name]) for name in ("wpe.weight", "ln_f.weight", "ln_f.bias")}
    return {
        "blocks": list(map(tensor_parallel, works.model_blocks(w))),
        "wte": padded_table(w["wte.weight"]),
        **rest,
    }


def gpt2_logits(w, x):
    logits = norm(x, w["ln_f.weight"], w["ln_f.bias"]) @ w["wte"].T
    return jnp.where(jnp.arange(len(w["wte"])) < works.VOCABULARY, logits, -jnp.inf)


def fine_tune() -> Trial:
    def loss_of(w, text):
        x = w["wte"][text[:, :-1]] + w["wpe.weight"][: works.SEQUENCE]
        for weights in w["blocks"]:
            x = block(weights, x)
        logits = gpt2_logits(w, x)
        return jnp.mean(
            jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, text[:, 1:, None], -1)[..., 0]
        )

    return training(
        loss_of, gpt2_weights(), [spread(works.ids(works.BATCH, works.SEQUENCE + 1))], lambda _, loss: loss
    )


def generate() -> Trial:
    w, prompt = gpt2_weights(), spread(works.ids(1, works.PROMPT_TOKENS))
    length = works.PROMPT_TOKENS + works.NEW_TOKENS

    @partial(jax.jit, donate_argnums=1)
    def advance(w, caches, ids, start):
        positions, updated = start + jnp.arange(ids.shape[1]), []

        def cached(q, *fresh):
            pairs = zip(caches[len(updated)], fresh, strict=True)
            updated.append([jax.lax.dynamic_update_slice_in_dim(old, new, start, 1) for old, new in pairs])
            return jax.nn.dot_product_attention(
                q, *updated[-1], mask=jnp.arange(length) <= positions[:, None]
            )

        x = w["wte"][ids] + w["wpe.weight"][positions]
        for weights in w["blocks"]:
            x = block(weights, x, cached)
        return updated, gpt2_logits(w, x[:, -1:]).argmax(-1)

    def step():
        empty = np.zeros((1, length, works.HEADS, works.HEAD_SIZE), np.float32)
        caches, fresh, start, made = (
            [[spread(empty.copy(), 2) for _ in "kv"] for _ in w["blocks"]],
            prompt,
            0,
            [],
        )
        for _ in range(works.NEW_TOKENS):
            start, (caches, fresh) = start + fresh.shape[1], advance(w, caches, fresh, start)
            made.append(fresh.item())
        return made

    return Trial(step, list)


def array_program(program: programs.Program) -> Trial:
    function = IMMUTABLE.get(program.function, program.function)
    wanted = inspect.signature(function).parameters
    own = {
        name: given for name, given in {"xp": jnp, "cdf": jax.scipy.special.ndtr}.items() if name in wanted
    }
    compiled = jax.jit(partial(function, **own))
    with jax.enable_x64(True):
        inputs = [spread(program.rows(at), 0 if cut else None) for at, cut in enumerate(program.split)]

    def step():
        with jax.enable_x64(True):
            return compiled(*inputs).block_until_ready()

    return Trial(step, np.asarray)


def jacobi(u):
    for _ in range(programs.SWEEPS):
        u = u.at[1:-1, 1:-1].set(0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]))
    return u


def heat(u):
    for _ in range(programs.HEAT_STEPS):
        u = u.at[1:-1, 1:-1, 1:-1].add(0.1 * programs.laplacian_3d(u))
    return u


IMMUTABLE = {programs.jacobi: jacobi, programs.heat: heat}
JAX = {
    **works.each_program(array_program),
    "add 8x8": partial(small, False),
    "matmul 8x8": partial(small, True),
    **works.each_reshard(reshard),
    "look up": look_up,
    "mlp": partial(layer, mlp, works.MLP_WEIGHTS),
    "block": partial(layer, block, works.BLOCK_WEIGHTS),
    "data-parallel AdamW": data_parallel,
    "add_n": add_n,
    "accumulate": accumulate,
    "gpt2 fine-tune": fine_tune,
    "gpt2 generate": generate,
}
