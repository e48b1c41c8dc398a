"""A linear layer as one op, over any number of input and output axes."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from shardwise.backend.devices import Array
from shardwise.errors import ShapeError
from shardwise.kernels.reference import products
from shardwise.layout import Shape, box_shape
from shardwise.ops.linalg.einsum import tensordot
from shardwise.ops.linalg.matmul import matmul, weight_gradient
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.cost import PRODUCT
from shardwise.runtime.dispatch import declare
from shardwise.runtime.tensor import DistTensor


def _signature(x: Shape, weight: Shape, bias: Shape | None, *, axes: int) -> Signature:
    rows = len(x) - axes
    if rows < 0 or x[rows:] != weight[:axes] or bias not in (None, weight[axes:]):
        raise ShapeError(f"inputs of shape {x} do not fit a weight of shape {weight} and a bias of {bias}")
    factors = tuple(range(rows + len(weight)))
    outputs = factors[len(x) :]
    return Signature(
        (factors[: len(x)], factors[rows:], None if bias is None else outputs),
        (factors[:rows] + outputs,),
        (x[:rows] + weight[axes:],),
        linear=((0,), (1,)) if bias is None else (),
    )


def _gradient(
    g: DistTensor, _: Any, x: DistTensor, weight: DistTensor, __: Any, axes: int
) -> tuple[Any, ...]:
    if weight.ndim == 2 and axes == 1:
        return lambda: matmul(g, weight, trans_y=True), weight_gradient(x, g), g
    rows = range(x.ndim - axes)
    outputs = (range(len(rows), g.ndim), range(axes, weight.ndim))
    return lambda: tensordot(g, weight, outputs), lambda: tensordot(x, g, (rows, rows)), g


@declare("linear", _signature, gradient=_gradient, saves=(0, 1), cost=PRODUCT)
def linear(x: Array, weight: Array, bias: Any, *, axes: int, site: Site) -> Array:
    """The last `axes` axes of `x` meet the first of `weight`.

    Where the result is partial, one rank adds the bias to its term, so the reduction can still be put off.
    """
    left, right, adds_bias = _folding(site, axes)
    y = products.matmul(x.reshape(left), weight.reshape(right))
    y = y.astype(site.outputs[0].dtype, copy=False).reshape(site.shape)
    if adds_bias:
        y += bias
    return y


@lru_cache(maxsize=1024)
def _folding(site: Site, axes: int) -> tuple[Shape, Shape, bool]:
    """The two matrices' shapes, and whether this rank adds a bias."""
    x, weight = map(box_shape, site.input_boxes[:2])
    inner, result = math.prod(weight[:axes]), site.outputs[0]
    is_first = not (result.attr.partial and result.mesh.index(site.rank, result.attr.partial))
    left, right = (math.prod(x[: len(x) - axes]), inner), (inner, math.prod(weight[axes:]))
    return left, right, is_first and site.inputs[2] is not None
