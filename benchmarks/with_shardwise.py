"""shardwise, eager with default settings and under `sw.compile`."""

import dataclasses
from functools import cache, partial

import numpy as np

import shardwise as sw
from benchmarks import works
from benchmarks.programs import Program
from benchmarks.timing import Contender, Trial
from shardwise import Partial, Replicate, Shard
from shardwise.examples import language
from shardwise.examples.gpt2 import GPT2

mesh = sw.init_mesh(dim_names=("tp",))
first_rank = sw.ProcessMesh([0])
PLACEMENTS = {"R": [Replicate()], "P": [Partial()], "S0": [Shard(0)], "S1": [Shard(1)]}


def spread(array: np.ndarray, axis: int | None = None, on=mesh, **options) -> sw.DistTensor:
    return sw.shard_tensor(array, on, None if axis is None else [Shard(axis)], **options)


def gathered(x) -> np.ndarray:
    return x.numpy() if isinstance(x, sw.DistTensor) else x


def small(product: bool) -> Trial:
    x, y, w = map(spread, works.small_operands(), (0, 0, None))
    return Trial((lambda: x @ w) if product else (lambda: x + y), gathered)


def in_layout(shape: tuple[int, int], source: str) -> sw.DistTensor:
    if source == "P":
        return sw.from_local(works.normal(*shape, seed=sw.rank()), mesh, [Partial()], shape=shape)
    return spread(works.normal(*shape), 0)


def reshard(shape: tuple[int, int], source: str, target: str) -> Trial:
    return Trial(partial(in_layout(shape, source).reshard, PLACEMENTS[target]), gathered)


def look_up() -> Trial:
    ids, table = spread(works.ids(512)), spread(works.normal(works.VOCABULARY, works.WIDTH), 0)
    return Trial(lambda: sw.embedding(ids, table).reshard([Replicate()]), gathered)


def mlp(w: dict, x: sw.DistTensor) -> sw.DistTensor:
    return sw.gelu(x @ w["w_in"] + w["b_in"], approximate=True) @ w["w_out"] + w["b_out"]


def block(w: dict, x: sw.DistTensor) -> sw.DistTensor:
    q, k, v = sw.einsum("bsd,dthe->tbhse", sw.layer_norm(x, w["scale1"], w["shift1"]), w["w_qkv"])
    x = x + sw.einsum("bhse,hed->bsd", sw.attention(q, k, v, causal=True), w["w_proj"])
    return x + mlp(w, sw.layer_norm(x, w["scale2"], w["shift2"]))


def layer(function, table: dict, wrap=lambda step: step, on=mesh) -> Trial:
    w = {
        name: spread(array, table[name][1], on, requires_grad=True)
        for name, array in works.weights(table).items()
    }
    x, g = (spread(array, None, on) for array in works.activations())
    x.requires_grad = True

    def step() -> tuple[sw.DistTensor, sw.DistTensor]:
        for leaf in (x, *w.values()):
            leaf.grad = None
        out = function(w, x)
        out.backward(g)
        return x.grad.reshard([Replicate()]), out

    return Trial(wrap(step), lambda results: results[0].numpy())


def data_parallel(wrap=lambda step: step) -> Trial:
    w = {name: spread(array, requires_grad=True) for name, array in works.weights(works.MLP_WEIGHTS).items()}
    x, target = (spread(array, 0) for array in works.activations())
    optimizer = sw.optim.AdamW(w.values(), works.LEARNING_RATE)

    def step() -> None:
        optimizer.zero_grad()
        ((mlp(w, x) - target) ** 2).mean().backward()
        optimizer.step()

    return Trial(wrap(step), lambda _: w["b_in"].numpy())


def add_n() -> Trial:
    return Trial(partial(sw.add_n, [spread(term, 0) for term in works.add_n_terms()]), gathered)


def accumulate(fused: bool) -> Trial:
    """Fused: what `backward` does for a weight that has a gradient already."""
    x, dout = map(spread, works.accumulation_operands(), (None, 1))
    weight = sw.zeros((works.WIDTH, works.HIDDEN), mesh, [Shard(1)], dtype=np.float32, requires_grad=True)
    weight.grad, out = np.zeros_like(weight), x @ weight

    def unfused() -> None:
        weight.grad += x.T @ dout

    return Trial(
        partial(out.backward, dout, retain_graph=True) if fused else unfused, lambda _: weight.grad.numpy()
    )


def array_program(program: Program, wrap=lambda function: function) -> Trial:
    on = sw.init_mesh((1, -1)) if program.mesh_dims == 2 else mesh
    inputs = []
    for at, shape in enumerate(program.shapes):
        layout = sw.DistAttr.replicated(on, len(shape))
        if program.split[at]:
            layout = sw.DistAttr(on, [*range(on.ndim), *[-1] * (len(shape) - on.ndim)])
        rows, *rest = (slice(part.start, part.stop) for part in layout.box(shape, sw.rank()))
        block = np.ascontiguousarray(program.rows(at, rows)[:, *rest])
        inputs.append(sw.from_local(block, on, layout, shape=shape))
    return Trial(partial(wrap(program.function), *inputs), gathered)


def on_one_core(program: Program) -> Trial:
    return Trial(partial(program.function, *map(program.rows, range(len(program.shapes)))), gathered)


def round_trip(source: str, target: str) -> Trial:
    """As a program that keeps NumPy's arrays does it."""
    x = in_layout(works.RESHARD_SHAPES["4 KiB"], source)
    block, shape, given, wanted = x.local, x.shape, PLACEMENTS[source], PLACEMENTS[target]
    return Trial(lambda: sw.from_local(block, mesh, given, shape=shape).reshard(wanted).local)


def gpt2() -> GPT2:
    model = language.load_pretrained(GPT2, works.MODEL, mesh, dropout=0.0)
    model.config = dataclasses.replace(model.config, end_tokens=())
    return model


def fine_tune() -> Trial:
    model, text = gpt2(), works.ids(works.BATCH, works.SEQUENCE + 1)
    optimizer = sw.optim.AdamW(model.named_parameters(), works.LEARNING_RATE)
    return Trial(partial(language.train_step, model, optimizer, text, max_norm=None), float)


def generate() -> Trial:
    model, prompt = gpt2(), works.ids(1, works.PROMPT_TOKENS)[0].tolist()
    return Trial(lambda: list(language.generate(model, prompt, works.NEW_TOKENS)), list)


@cache
def large_operands() -> list[np.ndarray]:
    return [works.normal(2048, 2048, seed=seed) for seed in range(2)]


def large_arrays(place) -> Contender:
    """For one rank against plain NumPy. Both read the same memory, since where it lies changes the time."""

    def trial(function) -> Trial:
        return Trial(partial(function, *map(place, large_operands())), gathered)

    return {
        "large elementwise": partial(trial, lambda x, y: np.exp(x * y) + 2 * x),
        "large sum": partial(trial, lambda x, y: x.sum(axis=1)),
        "large matmul": partial(trial, lambda x, y: x[:512] @ y),
    }


EAGER: Contender = {
    "add 8x8": partial(small, False),
    "matmul 8x8": partial(small, True),
    **works.each_reshard(reshard),
    "look up": look_up,
    "mlp": partial(layer, mlp, works.MLP_WEIGHTS),
    "block": partial(layer, block, works.BLOCK_WEIGHTS),
    "scaling": partial(layer, block, works.BLOCK_WEIGHTS),
    "data-parallel AdamW": data_parallel,
    "add_n": add_n,
    "accumulate": partial(accumulate, True),
    **works.each_program(array_program),
    "gpt2 fine-tune": fine_tune,
    "gpt2 generate": generate,
}
COMPILED: Contender = {
    work: lambda work=work: EAGER[work](wrap=sw.compile) for work in ("mlp", "block", "data-parallel AdamW")
} | works.each_program(partial(array_program, wrap=sw.compile))
FROM_LOCAL: Contender = {f"reshard 4 KiB {a}>{b}": partial(round_trip, a, b) for a, b in works.RESHARDS}
UNFUSED: Contender = {"accumulate": partial(accumulate, False)}
ONE_RANK: Contender = {
    "scaling": partial(EAGER["block"], on=first_rank),
    **large_arrays(lambda array: sw.from_local(array, first_rank, [Replicate()], shape=array.shape)),
}
NUMPY = large_arrays(np.asarray) | works.each_program(on_one_core)
