"""Cross-entropy. Over sharded classes it costs two small allreduces, and never gathers the logits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shardwise.backend.devices import Array
from shardwise.backend.dtypes import is_float, working_dtype
from shardwise.errors import ArgumentError, DTypeError, ShapeError
from shardwise.kernels.reference import loss, rows
from shardwise.layout import Shape
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.rules import Signature
from shardwise.runtime.call import Site
from shardwise.runtime.dispatch import Function, declare
from shardwise.runtime.moves import moved, reduced
from shardwise.runtime.op import like_first
from shardwise.runtime.operands import all_tensors
from shardwise.runtime.tensor import DistTensor


@declare("cross_entropy_peak", "...c,...->...", reduction="max", dtype=like_first, saves=())
def _peak(logits: Array, labels: Array) -> Array:
    """Each row's largest logit. The labels only have a say in the layout."""
    return loss.row_maxima(logits)


def _terms_signature(logits: Shape, labels: Shape, peak: Shape, **_: Any) -> Signature:
    signature = Signature.parse("...c,...,...->...", (logits, labels, peak))
    return replace(signature, outputs=((*(signature.outputs[0] or ()), None),), shapes=((*labels, 2),))


def _terms_gradient(
    g: DistTensor, _: Any, logits: DistTensor, labels: DistTensor, peak: DistTensor, ignore_index: int
) -> tuple[Any, ...]:
    return _logits_gradient(logits, labels, peak, g, layout=logits.dist_attr), None, None


@declare(
    "cross_entropy_terms",
    _terms_signature,
    dtype=lambda logits, *_, **__: working_dtype(logits.dtype),
    gradient=_terms_gradient,
    saves=(0, 1, 2),
    raises=True,
)
def _terms(logits: Array, labels: Array, peak: Array, *, ignore_index: int, site: Site) -> Array:
    rows.check_ids(labels, length=site.inputs[0].shape[-1], what="label", among="classes", skip=ignore_index)
    return loss.row_terms(logits, labels, peak, first=site.input_boxes[0][-1].start)


@declare("cross_entropy_terms_grad", "...c,...,...,...t->...c", whole="t", dtype=like_first)
def _logits_gradient(logits: Array, labels: Array, peak: Array, g: Array, *, site: Site) -> Array:
    return loss.logits_gradient(logits, labels, peak, g, first=site.box[-1].start)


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
    logits: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean"
) -> DistTensor:
    """The negative log-probability of each label, with classes on the last axis of `logits`.

    `reduction` is "mean" (over the labels that are not `ignore_index`), "sum" or "none".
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

    peak = reduced(_peak(logits, labels).detach(), "cross_entropy")
    terms = _terms(logits, labels, peak, ignore_index=ignore_index)
    losses = _row_losses(
        moved(terms, terms.dist_attr.reduced(), "cross_entropy"), labels, ignore_index=ignore_index
    )
    if reduction != "none":
        losses = losses.sum()
    if reduction == "mean":
        count = reduced(np.not_equal(labels, ignore_index).sum(), "cross_entropy")
        losses = losses / astype(count, losses.dtype)
    return astype(losses, logits.dtype)
