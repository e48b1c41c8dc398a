"""Random blocks. An element depends on nothing but the draw's key and its flat index in the whole tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from shardwise.comm import buffers
from shardwise.comm.devices import Array, array_module, device_of
from shardwise.layout import Box, Shape, box_shape

# A chunk passes through a dozen array operations, so on the host it should stay in cache.
_CHUNK = {"cpu": 1 << 14, "cuda": 1 << 23}

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE = 0x9E3779B97F4A7C15
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def _mixed(words: Array, salt: Array) -> Array:
    """Scramble in place. The salt keeps two draws from being shifted copies of one sequence."""
    words ^= words >> np.uint64(30)
    words *= _FIRST
    words ^= salt
    words ^= words >> np.uint64(27)
    words *= _SECOND
    words ^= words >> np.uint64(31)
    return words


def _chunks(key: Array, shape: Shape, box: Box) -> Iterator[Array]:
    """A random 64-bit word for each element of the block, in C order."""
    xp, limit = array_module(key), _CHUNK[device_of(key)]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # From the last split axis on, the block is made of runs of consecutive indices.
    last = max((axis for axis, held in enumerate(box) if len(held) < shape[axis]), default=0)
    run, runs = math.prod(box_shape(box[last:])), math.prod(box_shape(box[:last]))
    corner = sum(held.start * stride for held, stride in zip(box, strides, strict=True))
    steps = xp.arange(min(run, limit), dtype=np.uint64) * np.uint64(_STRIDE) + key[:1]
    together = max(1, limit // run)
    for first in range(0, runs, together):
        rest = xp.arange(first, min(first + together, runs))
        starts = xp.full(rest.shape, corner)
        for axis in reversed(range(last)):
            rest, index = xp.divmod(rest, len(box[axis]))
            starts += index * strides[axis]
        for offset in range(0, run, limit):
            bases = (starts + offset).astype(np.uint64) * np.uint64(_STRIDE)
            yield _mixed((bases[:, None] + steps[: run - offset]).ravel(), key[1:])


def draw(convert: Callable[[Array], Array], key: Array, shape: Shape, box: Box, dtype: np.dtype) -> Array:
    """The block `box` of a tensor whose elements are `convert` of random words."""
    block = buffers.empty_like(key, box_shape(box), dtype)
    flat, done = block.reshape(-1), 0
    for words in _chunks(key, shape, box) if block.size else ():
        flat[done : done + words.size] = convert(words)
        done += words.size
    return block


def _float_type(dtype: np.dtype) -> Any:
    return np.float64 if dtype.itemsize > 4 else np.float32


def _fraction(words: Array, bits: int, dtype: Any) -> Array:
    """The leading bits as a number in [0, 1). Signed integers convert faster than unsigned ones."""
    return (words >> np.uint64(64 - bits)).view(np.int64).astype(dtype) * dtype(2.0**-bits)


def uniform(words: Array, key: Array, low: Any, high: Any, dtype: np.dtype) -> Array:
    # No more bits than the dtype holds, so that nothing rounds up to 1.
    working = _float_type(dtype)
    unit = _fraction(words, min(53, ml_dtypes.finfo(dtype).nmant + 1), working)
    return unit if (low, high) == (0, 1) else unit * working(high - low) + working(low)


def normal(words: Array, key: Array, loc: Any, scale: Any, dtype: np.dtype) -> Array:
    """By the Box-Muller transform. Up to float32, one word is enough for both radius and angle."""
    xp, working = array_module(words), _float_type(dtype)
    if working is np.float64:
        area, turn = _fraction(words, 53, working), _fraction(_mixed(words, key[:1]), 53, working)
    else:
        area, turn = _fraction(words, 40, working), _fraction(words << np.uint64(40), 24, working)
    area += working(2.0**-54 if working is np.float64 else 2.0**-41)
    value = xp.sqrt(xp.log(area) * working(-2)) * xp.cos(turn * working(2 * math.pi))
    return value if (loc, scale) == (0, 1) else value * working(scale) + working(loc)


def integers(words: Array, key: Array, low: Any, span: Any, dtype: np.dtype) -> Array:
    """`low` and `span` are taken modulo 2**64."""
    if span:
        # Words past the last whole multiple of the span would favour small values; they are drawn again.
        highest = np.uint64(2**64 - 1 - 2**64 % int(span))
        while (again := words > highest).any():
            words[again] = _mixed(words[again] + np.uint64(_STRIDE), key[:1])
        words -= words // span * span
    words += low
    return words if dtype.kind == "u" else words.view(np.int64)


def bernoulli(words: Array, key: Array, p: Any, dtype: np.dtype) -> Array:
    return (words >> np.uint64(1)) < np.uint64(int(float(p) * 2**63))
