"""PyTorch DTensor over gloo, with the tensor-parallel styles and fused operators that its users pick."""

import atexit
import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional

from benchmarks import works
from benchmarks.timing import Trial

comm = MPI.COMM_WORLD
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{sys.argv[1]}.store", rank=comm.rank, world_size=comm.size)
atexit.register(dist.destroy_process_group)
mesh = init_device_mesh("cpu", (comm.size,))
PLACEMENTS = {"R": Replicate(), "P": Partial(), "S0": Shard(0), "S1": Shard(1)}


def spread(array, placement: str = "R") -> DTensor:
    return distribute_tensor(torch.from_numpy(array), mesh, [PLACEMENTS[placement]], src_data_rank=None)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().numpy()


def small(product: bool) -> Trial:
    x, y, w = map(spread, works.small_operands(), ("S0", "S0", "R"))
    return Trial((lambda: x @ w) if product else (lambda: x + y), whole)


def reshard(shape, source: str, target: str) -> Trial:
    if source == "P":
        x = DTensor.from_local(torch.from_numpy(works.normal(*shape, seed=comm.rank)), mesh, [Partial()])
    else:
        x = spread(works.normal(*shape), source)
    return Trial(partial(x.redistribute, mesh, [PLACEMENTS[target]]), whole)


def look_up() -> Trial:
    ids, table = spread(works.ids(512)), spread(works.normal(works.VOCABULARY, works.WIDTH), "S0")
    return Trial(lambda: functional.embedding(ids, table).redistribute(mesh, [Replicate()]), whole)


def filled(module: nn.Module, weight, bias=None) -> nn.Module:
    module.weight = nn.Parameter(torch.from_numpy(weight).contiguous())
    if bias is not None:
        module.bias = nn.Parameter(torch.from_numpy(bias))
    return module


def linear(weight, bias=None, style=None) -> nn.Module:
    layer = filled(nn.Linear(*weight.shape, bias=bias is not None, device="meta"), weight.T, bias)
    return parallelize_module(layer, mesh, style, src_data_rank=None) if style else layer


def mlp_module(w: dict, parallel: bool = True) -> nn.Module:
    return nn.Sequential(
        linear(w["w_in"], w["b_in"], parallel and ColwiseParallel()),
        nn.GELU("tanh"),
        linear(w["w_out"], w["b_out"], parallel and RowwiseParallel()),
    )


class Block(nn.Module):
    def __init__(self, w: dict) -> None:
        super().__init__()
        self.norm1, self.norm2 = (
            filled(nn.LayerNorm(works.WIDTH), w[f"scale{i}"], w[f"shift{i}"]) for i in "12"
        )
        # Heads go first, so that a split by columns keeps each head's q, k and v together.
        weight = w["w_qkv"].swapaxes(1, 2).reshape(works.WIDTH, -1)
        bias = w["b_qkv"].swapaxes(0, 1).ravel() if "b_qkv" in w else None
        self.qkv = linear(weight, bias, ColwiseParallel())
        self.proj = linear(w["w_proj"].reshape(works.WIDTH, -1), w.get("b_proj"), RowwiseParallel())
        self.mlp = mlp_module(w)

    def forward(self, x, cache=None):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (-1, 3, works.HEAD_SIZE)).permute(3, 0, 2, 1, 4)
        if cache is not None:
            k, v = cache[:] = (
                [torch.cat(pair, 2) for pair in zip(cache, (k, v), strict=True)] if cache else (k, v)
            )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1)
        x = x + self.proj(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def layer(build, table: dict) -> Trial:
    module = build(works.weights(table))
    x, g = map(torch.from_numpy, works.activations())
    x.requires_grad = True

    def step():
        module.zero_grad()
        x.grad = None
        out = module(x)
        out.backward(g)
        # Reading a result waits for its reduction.
        out[0, 0, 0].item()
        return x.grad + 0

    return Trial(step, whole)


def data_parallel() -> Trial:
    module = mlp_module(works.weights(works.MLP_WEIGHTS), parallel=False)
    module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    x, target = (torch.from_numpy(a).chunk(comm.size)[comm.rank] for a in works.activations())
    optimizer = torch.optim.AdamW(module.parameters(), works.LEARNING_RATE, fused=True)

    def step():
        optimizer.zero_grad()
        functional.mse_loss(module(x), target).backward()
        optimizer.step()
        return module.module[0].bias

    return Trial(step, whole)


def add_n() -> Trial:
    return Trial(partial(works.summed, [spread(term, "S0") for term in works.add_n_terms()]), whole)


def accumulate() -> Trial:
    x, dout = map(spread, works.accumulation_operands(), ("R", "S1"))
    total = torch.zeros_like(x.T @ dout)
    return Trial(lambda: total.to_local().addmm_(x.to_local().T, dout.to_local()), lambda _: whole(total))


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        w = works.model_weights()
        self.blocks = nn.ModuleList(Block(block) for block in works.model_blocks(w))
        self.tokens = nn.Parameter(spread(w["wte.weight"], "S0"))
        self.positions = nn.Parameter(torch.from_numpy(w["wpe.weight"]))
        self.norm = filled(nn.LayerNorm(works.WIDTH), w["ln_f.weight"], w["ln_f.bias"])

    def forward(self, ids, start=0, caches=None):
        x = functional.embedding(DTensor.from_local(ids, mesh), self.tokens).full_tensor()
        x = x + self.positions[start : start + ids.shape[1]]
        for number, block in enumerate(self.blocks):
            x = block(x, caches and caches[number])
        x = self.norm(x[:, -1] if caches else x.flatten(0, 1))
        return functional.linear(DTensor.from_local(x, mesh), self.tokens)


def fine_tune() -> Trial:
    model, text = Gpt2(), torch.from_numpy(works.ids(works.BATCH, works.SEQUENCE + 1))
    groups = [
        {"params": [p for p in model.parameters() if isinstance(p, DTensor) == split]} for split in (0, 1)
    ]
    optimizer = torch.optim.AdamW(groups, works.LEARNING_RATE, fused=True)

    def step():
        optimizer.zero_grad()
        with loss_parallel():
            loss = functional.cross_entropy(model(text[:, :-1]), text[:, 1:].flatten())
            loss.backward()
        optimizer.step()
        return loss

    return Trial(step, whole)


def generate() -> Trial:
    model, prompt = Gpt2(), torch.from_numpy(works.ids(1, works.PROMPT_TOKENS))

    @torch.no_grad()
    def step():
        caches, fresh, start, made = [[] for _ in model.blocks], prompt, 0, []
        for _ in range(works.NEW_TOKENS):
            logits = model(fresh, start, caches).full_tensor()
            start, fresh = start + fresh.shape[1], logits.argmax(-1, keepdim=True)
            made.append(fresh.item())
        return made

    return Trial(step, list)


DTENSOR = {
    "add 8x8": partial(small, False),
    "matmul 8x8": partial(small, True),
    **works.each_reshard(reshard),
    "look up": look_up,
    "mlp": partial(layer, mlp_module, works.MLP_WEIGHTS),
    "block": partial(layer, Block, works.BLOCK_WEIGHTS),
    "data-parallel AdamW": data_parallel,
    "add_n": add_n,
    "accumulate": accumulate,
    "gpt2 fine-tune": fine_tune,
    "gpt2 generate": generate,
}
