"""Random blocks. An element depends on nothing but the draw's key and its flat index in the whole tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array, array_module, device_of
from shardwise.kernels.registry import accelerated
from shardwise.layout import Box, Shape, box_shape

# A chunk passes through a dozen array operations, so on the host it should stay in cache.
_CHUNK = {"cpu": 1 << 14, "cuda": 1 << 23}

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE = 0x9E3779B97F4A7C15
FIRST_FACTOR, SECOND_FACTOR = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def _mixed(words: Array, salt: Array) -> Array:
    """Scramble in place. The salt keeps two draws from being shifted copies of one sequence."""
    words ^= words >> np.uint64(30)
    words *= FIRST_FACTOR
    words ^= salt
    words ^= words >> np.uint64(27)
    words *= SECOND_FACTOR
    words ^= words >> np.uint64(31)
    return words


def _words(steps: Array, bases: Array, key: Array) -> Array:
    return _mixed((bases[:, None] + steps).ravel(), key[1:])


def _chunks(key: Array, shape: Shape, box: Box) -> Iterator[tuple[Array, Array]]:
    """The block's counters in C order, a chunk at a time: each of `steps` added to each of `bases`."""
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
            yield steps[: run - offset], bases


def draw(
    distribution: Callable[..., Array],
    key: Array,
    parameters: tuple[Any, ...],
    shape: Shape,
    box: Box,
    dtype: np.dtype,
) -> Array:
    """The block `box` of a random tensor. `distribution` is one of the functions below."""
    block = buffers.empty_like(key, box_shape(box), dtype)
    flat, done = block.reshape(-1), 0
    for steps, bases in _chunks(key, shape, box) if block.size else ():
        values = distribution(steps, bases, key, *parameters, dtype)
        flat[done : done + values.size] = values
        done += values.size
    return block


def _float_type(dtype: np.dtype) -> Any:
    return np.float64 if dtype.itemsize > 4 else np.float32


def _fraction(words: Array, bits: int, dtype: Any) -> Array:
    """The leading bits as a number in [0, 1). Signed integers convert faster than unsigned ones."""
    return (words >> np.uint64(64 - bits)).view(np.int64).astype(dtype) * dtype(2.0**-bits)


def uniform(steps: Array, bases: Array, key: Array, low: Any, high: Any, dtype: np.dtype) -> Array:
    # No more bits than the dtype holds, so that nothing rounds up to 1.
    working = _float_type(dtype)
    unit = _fraction(_words(steps, bases, key), min(53, ml_dtypes.finfo(dtype).nmant + 1), working)
    return unit if (low, high) == (0, 1) else unit * working(high - low) + working(low)


def normal(steps: Array, bases: Array, key: Array, loc: Any, scale: Any, dtype: np.dtype) -> Array:
    """By the Box-Muller transform. Up to float32, one word is enough for both radius and angle."""
    xp, working, words = array_module(key), _float_type(dtype), _words(steps, bases, key)
    if working is np.float64:
        area, turn = _fraction(words, 53, working), _fraction(_mixed(words, key[:1]), 53, working)
    else:
        area, turn = _fraction(words, 40, working), _fraction(words << np.uint64(40), 24, working)
    area += working(2.0**-54 if working is np.float64 else 2.0**-41)
    # Half a turn gives every sine once, and small angles are quicker.
    value = xp.sqrt(xp.log(area) * working(-2)) * xp.sin((turn - working(0.5)) * working(math.pi))
    return value if (loc, scale) == (0, 1) else value * working(scale) + working(loc)


def integers(steps: Array, bases: Array, key: Array, low: Any, span: Any, dtype: np.dtype) -> Array:
    """`low` and `span` are taken modulo 2**64."""
    words = _words(steps, bases, key)
    if span:
        # Words past the last whole multiple of the span would favour small values; they are drawn again.
        highest = np.uint64(2**64 - 1 - 2**64 % int(span))
        while (again := words > highest).any():
            words[again] = _mixed(words[again] + np.uint64(_STRIDE), key[:1])
        words -= words // span * span
    words += low
    return words if dtype.kind == "u" else words.view(np.int64)


@accelerated(work=lambda steps, bases, *_: 4 * steps.size * bases.size)
def bernoulli(steps: Array, bases: Array, key: Array, threshold: Any, dtype: np.dtype) -> Array:
    """True with probability `threshold` / 2**63."""
    return (_words(steps, bases, key) >> np.uint64(1)) < threshold
