"""Random tensors. One seed gives the same bits on any mesh and layout, and each rank draws only its part."""

from __future__ import annotations

import hashlib
import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import as_dtype, is_float
from shardwise.comm.world import init_mesh
from shardwise.errors import ArgumentError, DTypeError, RangeError
from shardwise.kernels.reference import random as kernels
from shardwise.layout import PlacementsLike, ProcessMesh, Shape, as_attr, as_shape
from shardwise.ops.creation import create, creation_signature, split_at_mesh, stated_dtype
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function
from shardwise.runtime.distribute import shard_tensor
from shardwise.runtime.mode import before_change
from shardwise.runtime.operands import replicated
from shardwise.runtime.tape import remembered
from shardwise.runtime.tensor import DistTensor

__all__ = ["Generator", "default_rng"]


def _random_op(distribution: Callable[..., Array]) -> Function:
    def kernel(key: Array, *parameters: Any, shape: Shape, dtype: np.dtype, device: str, site: Site) -> Array:
        return kernels.draw(distribution, key, parameters, shape, site.box, dtype)

    return Function(f"random_{distribution.__name__}", creation_signature, kernel, dtype=stated_dtype)


_normal, _uniform = _random_op(kernels.normal), _random_op(kernels.uniform)
_integers, _bernoulli = _random_op(kernels.integers), _random_op(kernels.bernoulli)


class Generator:
    """A stream of random tensors. Every rank makes the same calls, also those outside a tensor's mesh.

    Each method takes `shape, mesh, placements=None` and the options `dtype`, `device` and `requires_grad`.
    A distribution's parameters go by keyword or, as in NumPy, ahead of the shape.
    """

    def __init__(self, seed: int | Sequence[int]) -> None:
        self.state = {"seed": seed, "draws": 0}

    @property
    def state(self) -> dict[str, Any]:
        """Plain values that can be saved, and assigned back on any number of ranks."""
        return {"seed": self._seed[0] if len(self._seed) == 1 else list(self._seed), "draws": self._draws}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        try:
            seed, draws = state["seed"], operator.index(state["draws"])
            seeds = [operator.index(part) for part in (seed if np.ndim(seed) else [seed])]
        except (KeyError, TypeError):
            raise DTypeError(
                f"a generator needs a seed (an integer or a list of them) and a count of draws, not {state!r}"
            ) from None
        if min([draws, *seeds]) < 0:
            raise ArgumentError(f"a seed and a count of draws cannot be negative, but got {state!r}")
        before_change(self)
        self._seed, self._draws = seeds, draws

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = dict(state)

    def normal(self, *arguments: Any, dtype: Any = None, **options: Any) -> DistTensor:
        """normal([loc, [scale,]] shape, mesh, placements=None)"""
        loc, scale = _parameters("normal", arguments, options, loc=0.0, scale=1.0)
        if not scale >= 0:
            raise ArgumentError(f"normal: the scale cannot be {scale}")
        return self._draw(_normal, (float(loc), float(scale)), _float_dtype(dtype), **options)

    def uniform(self, *arguments: Any, dtype: Any = None, **options: Any) -> DistTensor:
        """uniform([low, [high,]] shape, mesh, placements=None): from [low, high), by default [0, 1)."""
        low, high = _parameters("uniform", arguments, options, low=0.0, high=1.0)
        if not 0 <= high - low < np.inf:
            raise ArgumentError(f"uniform: the range from {low} to {high} must be finite and not reversed")
        return self._draw(_uniform, (float(low), float(high)), _float_dtype(dtype), **options)

    standard_normal, random = normal, uniform

    def integers(
        self, *arguments: Any, dtype: Any = None, endpoint: bool = False, **options: Any
    ) -> DistTensor:
        """integers([low,] high, shape, mesh, placements=None): from [low, high)."""
        low, high = _parameters("integers", arguments, options, low=None, high=None)
        low, high = (0, low) if high is None else (low or 0, high)
        dtype = as_dtype(np.int64 if dtype is None else dtype)
        if dtype.kind not in "biu" or not all(isinstance(bound, int | np.integer) for bound in (low, high)):
            raise DTypeError(
                f"integers needs integer bounds and dtype, as in rng.integers(0, 10, shape, mesh), "
                f"but got {low}, {high} and {dtype}"
            )
        low, high = int(low), int(high) + bool(endpoint)
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low >= high:
            raise ArgumentError(f"integers: there is no integer in [{low}, {high})")
        if low < least or high - 1 > most:
            raise RangeError(f"integers: [{low}, {high}) does not fit {dtype}; choose a wider dtype")
        parameters = np.uint64(low % 2**64), np.uint64((high - low) % 2**64)
        return self._draw(_integers, parameters, dtype, **options)

    def _draw(
        self,
        op: Function,
        parameters: tuple[Any, ...],
        dtype: np.dtype,
        *,
        shape: Any,
        mesh: ProcessMesh,
        placements: PlacementsLike = None,
        device: str | None = None,
        requires_grad: bool = False,
    ) -> DistTensor:
        # Checked first, so that a refused call does not advance the stream.
        layout = as_attr(placements, mesh, len(as_shape(shape)))
        key = next_key(self, mesh, device or "cpu")
        return create(op, (key, *parameters), shape, mesh, layout, dtype, device, requires_grad)

    def _advance(self) -> np.ndarray:
        digest = hashlib.blake2b(f"{self._seed} {self._draws}".encode(), digest_size=16).digest()
        before_change(self)
        self._draws += 1
        return np.frombuffer(digest, "<u8")

    def __repr__(self) -> str:
        return f"Generator({self.state})"


def default_rng(seed: int | Sequence[int] | Generator | None = None) -> Generator:
    """A generator. Without a seed, rank 0 picks one for all, so every rank must make the call."""
    if seed is None:
        seed = shard_tensor(np.int64(secrets.randbits(63)), init_mesh(), src=0).item()
    return seed if isinstance(seed, Generator) else Generator(seed)


def next_key(rng: Generator, mesh: ProcessMesh, device: str) -> DistTensor:
    """The two replicated words that key the next draw."""
    if not isinstance(rng, Generator):
        raise DTypeError(f"expected a generator from sw.random.default_rng(seed), not {type(rng).__name__}")
    return remembered(lambda: replicated(rng._advance(), mesh, device))


def bernoulli_operands(rng: Generator, like: DistTensor, p: float) -> tuple[DistTensor, np.uint64]:
    """The key and the threshold of the next draw, for bools that are each true with probability `p`."""
    return next_key(rng, like.mesh, like.device), np.uint64(int(float(p) * 2**63))


def bernoulli_like(rng: Generator, like: DistTensor, p: float) -> DistTensor:
    """Such bools, with the shape and shards of `like`."""
    operands = bernoulli_operands(rng, like, p)
    return create(_bernoulli, operands, like.shape, like.mesh, like.dist_attr.reduced(), bool, like.device)


def _parameters(name: str, arguments: tuple[Any, ...], options: dict[str, Any], **defaults: Any) -> list[Any]:
    """Take a distribution's parameters out of the call; `options` is left with those of `_draw`."""
    leading = list(split_at_mesh(name, arguments, options))
    if "size" in options:
        options["shape"] = options.pop("size")
    if "shape" not in options and leading:
        options["shape"] = leading.pop()
    given = dict(zip(defaults, leading, strict=False))
    unknown = set(options) - {"shape", "mesh", "placements", "device", "requires_grad", *defaults}
    if "shape" not in options or len(leading) > len(defaults) or unknown or set(given) & set(options):
        raise ArgumentError(f"call it as {name}([{', '.join(defaults)},] shape, mesh, placements, dtype=...)")
    values = [given.get(key, options.pop(key, default)) for key, default in defaults.items()]
    if any(np.ndim(value) or isinstance(value, str | complex) for value in values):
        raise DTypeError(f"{name}: {' and '.join(defaults)} are real numbers; scale the result for arrays")
    return values


def _float_dtype(dtype: Any) -> np.dtype:
    found = as_dtype(np.float64 if dtype is None else dtype)
    if not is_float(found):
        raise DTypeError(f"this distribution gives real floats, not {found}")
    return found
