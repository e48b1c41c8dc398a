"""Cross-entropy. Over sharded classes it costs two small allreduces, and never gathers the logits."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from shardwise.backend import buffers
from shardwise.backend.devices import Array
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference import loss, products, rows
from shardwise.layout import DistAttr, Shape
from shardwise.ops.creation import ones
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import moved, reduced
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import all_tensors, as_tensor
from shardwise.runtime.tensor import DistTensor


@declare("cross_entropy_peak", "...c,...->...", reduction="max", dtype=like_first, saves=())
def _peak(logits: Array, labels: Array) -> Array:
    """Each row's largest logit. The labels only have a say in the layout."""
    return loss.row_maxima(logits)


def _terms_signature(
    logits: Shape, labels: Shape, peak: Shape, weight: Shape | None = None, **_: Any
) -> Signature:
    signature = Signature.parse("...c,...,...,c->...", (logits, labels, peak, weight))
    shape = (*labels, 2 if weight is None else 3)
    return replace(signature, outputs=((*(signature.outputs[0] or ()), None),), shapes=(shape,))


def _terms_gradient(g: DistTensor, _: Any, logits: DistTensor, *rest: Any, **__: Any) -> tuple[Any, ...]:
    return _logits_gradient(logits, *rest, g, layout=logits.dist_attr), None, None, None


@declare(
    "cross_entropy_terms",
    _terms_signature,
    dtype=lambda logits, *_, **__: working_dtype(logits.dtype),
    gradient=_terms_gradient,
    saves=(0, 1, 2, 3),
    raises=True,
)
def _terms(logits: Array, labels: Array, peak: Array, weight: Any, *, ignore_index: int, site: Site) -> Array:
    """With `weight`, a third term for smoothing: the weighted sum of logit - peak."""
    rows.check_ids(labels, length=site.inputs[0].shape[-1], what="label", among="classes", skip=ignore_index)
    terms = loss.row_terms(logits, labels, peak, first=site.input_boxes[0][-1].start)
    if weight is None:
        return terms
    sums = products.product(products.as_rows(logits), weight[:, None], dtype=terms.dtype)
    return np.concatenate(
        [terms, sums.reshape(*peak.shape, 1) - peak[..., None] * weight.sum(keepdims=True)], axis=-1
    )


@declare("cross_entropy_terms_grad", "...c,...,...,c,...t->...c", whole="t", dtype=like_first)
def _logits_gradient(
    logits: Array, labels: Array, peak: Array, weight: Any, g: Array, *, site: Site
) -> Array:
    if weight is None:
        return loss.logits_gradient(logits, labels, peak, g, first=site.box[-1].start)
    result = loss.logits_gradient(logits, labels, peak, buffers.copy(g[..., :2]), first=site.box[-1].start)
    total = products.as_rows(buffers.contiguous(result))
    return products.add_product(total, g[..., 2].reshape(1, -1), weight[None]).reshape(result.shape)


_row_gradient = Function(
    "cross_entropy_grad", "...t,...,...->...t", loss.row_gradient, whole="t", dtype=like_first
)
_row_losses = Function(
    "cross_entropy",
    "...t,...->...",
    loss.row_losses,
    whole="t",
    dtype=like_first,
    saves=(0, 1),
    gradient=lambda g, _, terms, labels, **attrs: (_row_gradient(terms, labels, g, **attrs), None),
)


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    weight: Any = None,
    label_smoothing: float = 0.0,
) -> DistTensor:
    """The negative log-probability of each label, with classes on the last axis of `logits`.

    `reduction` is "mean" (over the labels that are not `ignore_index`), "sum" or "none". `weight` has a
    factor for each class, and the mean then divides by the labels' weights. `label_smoothing` is the share of
    each target that is spread evenly over all classes.
    """
    logits, labels = all_tensors((logits, labels), "cross_entropy")
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"cross_entropy: reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ShapeError(
            f"cross_entropy: logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, "
            f"but got {labels.shape}; classes go on the last axis"
        )
    if labels.dtype.kind not in "iu" or not is_float(logits.dtype):
        raise DTypeError(
            f"cross_entropy takes float logits and integer labels, not {logits.dtype} and {labels.dtype}"
        )
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing is between 0 and 1, not {label_smoothing!r}")
    dtype, share = working_dtype(logits.dtype), float(label_smoothing)
    weight = None if weight is None else _class_weights(weight, logits, dtype)
    smoothed = weight if share else None
    if share and weight is None:
        smoothed = ones(logits.shape[-1:], logits.mesh, dtype=dtype, device=logits.device)

    peak = reduced(_peak(logits, labels).detach(), "cross_entropy")
    terms: Any = reduced(_terms(logits, labels, peak, smoothed, ignore_index=ignore_index), "cross_entropy")
    counts: Any = None
    if weight is not None or share or reduction == "mean":
        counts = is_counted = np.not_equal(labels, ignore_index)
    losses = _row_losses(terms[..., :2] if share else terms, labels, ignore_index=ignore_index)
    if weight is not None:
        counts = weight[np.where(is_counted, labels, 0)] * is_counted
        losses = losses * counts
    if smoothed is not None:
        # An ignored row's terms may be NaN, which must not reach its gradient.
        sums, spread = np.where(is_counted, terms[..., 0], 1), np.where(is_counted, terms[..., 2], 0)
        losses = (1 - share) * losses + share / logits.shape[-1] * (smoothed.sum() * np.log(sums) - spread)
    if reduction != "none":
        losses = losses.sum()
    if reduction == "mean":
        losses = losses / astype(reduced(counts.sum(), "cross_entropy"), losses.dtype)
    return astype(losses, logits.dtype)


def _class_weights(weight: Any, logits: DistTensor, dtype: np.dtype) -> DistTensor:
    weight = as_tensor(weight, logits)
    if weight.shape != logits.shape[-1:]:
        raise ShapeError(
            f"cross_entropy: weight needs a number for each of the {logits.shape[-1]} classes, "
            f"but has shape {weight.shape}"
        )
    if weight.dtype.kind == "c" or weight.requires_grad:
        raise ArgumentError("cross_entropy: weight holds real numbers that get no gradient; detach it")
    return astype(moved(weight, DistAttr.replicated(logits.mesh, 1), "cross_entropy"), dtype)
