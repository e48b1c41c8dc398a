"""Reverse-mode differentiation. A gradient is a whole logical value; its layout only decides the traffic."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np

from shardwise.comm.attempts import merged
from shardwise.errors import ShapeError, UsageError
from shardwise.layout import DistAttr, TensorSpec
from shardwise.ops.creation import ones
from shardwise.ops.elementwise.ufuncs import _astype, add_into
from shardwise.ops.nn.sparse import is_sparse, lookups_of, row_sparse
from shardwise.ops.reductions.basic import sum_to_shape
from shardwise.runtime.access import stored
from shardwise.runtime.mode import before_change, mode, switched
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import as_tensor
from shardwise.runtime.tape import Accumulable, Slot, TapeEntry
from shardwise.runtime.tensor import DistTensor


def backward(root: DistTensor, gradient: Any = None, *, retain_graph: bool = False) -> None:
    """Add the gradient of `root` to `.grad` of every leaf that it was computed from."""
    if root._slot is None:
        raise UsageError("this tensor does not depend on any that was made with requires_grad=True")
    if gradient is None:
        if root.size != 1:
            raise ShapeError(f"backward() starts from one number, not shape {root.shape}; sum it first")
        gradient = ones(root.shape, root.mesh, root.dist_attr.reduced(), dtype=root.dtype, device=root.device)
    elif np.shape(gradient) != root.shape:
        raise ShapeError(f"a gradient of shape {np.shape(gradient)} does not fit shape {root.shape}")
    backward_together([(root, as_tensor(gradient, root))], retain_graph)


def backward_together(roots: list[tuple[DistTensor, DistTensor]], retain_graph: bool = False) -> None:
    """One pass from several tensors that need a gradient, each with its own."""
    mode.local_reads.clear()
    starts: list[Any] = []
    for root, gradient in roots:
        if root._origin is not None:
            gradient = gradient.detach()
            gradient._origin = merged(gradient._origin, root._origin)
        starts.append((root._slot, gradient))
    with switched(records_grad=False):
        _Pass(retain_graph).run(starts)


def gradient_of(leaf: DistTensor) -> Any:
    """What `backward` has accumulated for this leaf, or None."""
    return None if leaf._slot is None else leaf._slot.grad


def set_gradient(leaf: DistTensor, value: Any) -> None:
    if value is not None:
        value = _as_gradient(value, leaf)
    if (slot := leaf._leaf_slot()) is not None:
        before_change(slot)
        slot.grad = value


def _as_gradient(value: Any, leaf: DistTensor) -> DistTensor:
    if leaf._slot is None or leaf._slot.entry is not None:
        raise UsageError("only a tensor made with requires_grad=True keeps a gradient")
    if np.shape(value) != leaf.shape:
        raise ShapeError(f"a gradient of shape {np.shape(value)} does not fit shape {leaf.shape}")
    if is_sparse(value) and value.dist_attr is leaf.dist_attr:
        return row_sparse(lookups_of(value), _gradient_spec(value, leaf._slot))
    with switched(records_grad=False):
        return _settled([_fitted(as_tensor(value, leaf), leaf._slot).detach()], leaf._slot)


class _Pass:
    def __init__(self, retain_graph: bool) -> None:
        self.retain_graph = retain_graph
        self.terms: dict[Slot, list[DistTensor]] = {}
        """What has arrived for each tensor, already summed where the layouts are equal."""
        self.awaited: dict[Slot, int] = {}

    def run(self, roots: list[tuple[Slot, DistTensor]]) -> None:
        outputs = self._explore([root for root, _ in roots])
        for root, gradient in roots:
            self._deliver(root, gradient)
        for node in sorted(outputs, key=attrgetter("order"), reverse=True):
            self._visit(node, outputs.pop(node))

    def _explore(self, stack: list[Slot]) -> dict[TapeEntry, list[Slot]]:
        outputs: dict[TapeEntry, list[Slot]] = {}
        while stack:
            slot = stack.pop()
            count = self.awaited[slot] = self.awaited.get(slot, 0) + 1
            if slot.entry is None or count > 1:
                continue
            if slot.entry.gradient is None:
                raise UsageError(
                    "backward() already ran through these ops; pass retain_graph=True the first time"
                )
            if slot.entry not in outputs:
                stack += [source for source in slot.entry.inputs if source is not None]
            outputs.setdefault(slot.entry, []).append(slot)
        return outputs

    def _visit(self, node: TapeEntry, slots: list[Slot]) -> None:
        gradients: list[Any] = [None] * len(node.outputs)
        is_reached = False
        for slot in slots:
            if terms := self.terms.pop(slot, None):
                gradients[slot.index], is_reached = _settled(terms, slot), True
        entries: Any = [None] * len(node.inputs)
        if is_reached:
            assert node.gradient is not None
            entries = node.gradient(gradients)
        if not self.retain_graph:
            node.gradient = None
        for source, entry in zip(node.inputs, entries, strict=True):
            if source is not None:
                self._deliver(source, entry)

    def _deliver(self, slot: Slot, entry: Any) -> None:
        if slot.entry is None:
            if slot.is_frozen:
                return
            before_change(slot)
        terms = self.terms.setdefault(slot, [])
        if isinstance(entry, Accumulable) and _accumulated(slot, terms, entry):
            entry = None
        if callable(entry):
            entry = entry()
        if (
            is_sparse(entry)
            and slot.entry is None
            and (slot.grad is None or _is_sparse_like(slot.grad, entry))
        ):
            earlier = [] if slot.grad is None else lookups_of(slot.grad)
            slot.grad = row_sparse([*earlier, *lookups_of(entry)], _gradient_spec(entry, slot))
        elif entry is not None:
            _add_term(terms, _fitted(entry, slot))
        del entry
        self.awaited[slot] -= 1
        if slot.entry is None and not self.awaited[slot] and self.terms.pop(slot):
            if slot.grad is not None:
                terms.append(_settled(terms, slot))
                terms.insert(0, slot.grad.detach())
                slot.grad = None
            slot.grad = _settled(terms, slot)


def _is_sparse_like(gradient: DistTensor, other: DistTensor) -> bool:
    return is_sparse(gradient) and gradient.dist_attr is other.dist_attr


def _gradient_spec(gradient: DistTensor, slot: Slot) -> TensorSpec:
    return TensorSpec(gradient.shape, gradient.dist_attr, slot.grad_dtype, gradient.device)


def _accumulated(slot: Slot, terms: list[DistTensor], entry: Accumulable) -> bool:
    """Whether the entry could be added straight onto the leaf's gradient, or onto an earlier term."""
    if slot.entry is None and slot.grad is not None and not is_sparse(slot.grad):
        # Whoever still holds the old `.grad` keeps its value, so it is not written to through that name.
        earlier, slot.grad = slot.grad.detach(), None
        total = entry.add_to(earlier)
        slot.grad = earlier if total is None else total
        if total is not None:
            return True
    # A term that came back through a reshard may still lie on the other mesh.
    if terms and terms[0].mesh == slot.spec.mesh and (total := entry.add_to(terms[0])) is not None:
        terms[0] = total
        return True
    return False


def _add_term(terms: list[DistTensor], term: DistTensor) -> None:
    for index, earlier in enumerate(terms):
        if earlier._spec is term._spec:
            terms[index] = add_into(earlier, term)
            return
    terms.append(term.detach())


def _fitted(gradient: DistTensor, slot: Slot) -> DistTensor:
    """With the tensor's shape, and real if the tensor is."""
    if gradient._spec is slot.spec and slot.spec.gathered is None:
        return gradient
    if gradient.shape != slot.spec.shape:
        if gradient.itemsize < slot.grad_dtype.itemsize and np.can_cast(gradient.dtype, slot.grad_dtype):
            gradient = _cast(gradient, slot.grad_dtype, gradient.dist_attr)
        gradient = sum_to_shape(gradient, slot.spec.shape)
    if gradient.dtype.kind == "c" and slot.spec.dtype.kind != "c":
        gradient = gradient.real
    # The gradient of a fully sharded parameter is an ordinary tensor, which ops do not gather.
    return stored(gradient)


def _settled(terms: list[DistTensor], slot: Slot) -> DistTensor:
    """The sum of the terms, in the layout and dtype that the tensor's gradient has. `terms` is used up."""
    target = _gradient_layout(terms, slot)
    if len(terms) == 1 and terms[0]._spec.attr is target and terms[0].dtype == slot.grad_dtype:
        return terms.pop()
    if len(terms) > 1:
        owed = {dim for term in terms if term.mesh == target.mesh for dim in term.dist_attr.partial}
        if any(dim not in target.partial for dim in owed):
            # Terms that differ only in what they owe are added first, so that one reduction serves all.
            merged: list[DistTensor] = []
            while terms:
                attr = terms[0].dist_attr
                if attr.partial and attr.mesh == target.mesh and not owed & set(attr.sharded_dims):
                    attr = attr.with_partial(owed)
                _add_term(merged, moved(terms.pop(0), attr, "backward"))
            terms = merged
    total: list[DistTensor] = []
    while terms:
        owes = any(dim not in target.partial for dim in terms[0].dist_attr.partial)
        if owes and slot.entry is None and slot.reduce_dtype is not None:
            terms[0] = moved(as_sent(terms[0], slot), target, "backward")
        _add_term(total, moved(_cast(terms.pop(0), slot.grad_dtype, target), target, "backward"))
    return total[0]


def as_sent(terms: DistTensor, slot: Slot | None) -> DistTensor:
    """A leaf's partial gradient, in the dtype that it is to be reduced in."""
    if slot is None or slot.reduce_dtype is None or slot.reduce_dtype == terms.dtype:
        return terms
    return _astype(terms, layout=terms.dist_attr, dtype=slot.reduce_dtype)


def _cast(term: DistTensor, dtype: np.dtype, target: DistAttr) -> DistTensor:
    """The term as `dtype`, such that any reduction it owes is taken in the wider of the two types."""
    if term.dtype == dtype:
        return term
    if not np.can_cast(term.dtype, dtype):
        term = moved(term, target.reduced(), "backward")
    return _astype(term, layout=term.dist_attr, dtype=dtype)


def _gradient_layout(terms: list[DistTensor], slot: Slot) -> DistAttr:
    """Sharded like the tensor. Where the tensor is replicated, a reduction is put off if that saves one.

    It does for a leaf, whose gradient may grow further, and for the result of an op with one input that
    needs a gradient, which hands the reduction on. An op with several would owe it several times.
    """
    attr = slot.spec.attr
    first = terms[0].dist_attr
    if len(terms) == 1 and first is attr and not attr.partial:
        return attr
    if slot.entry is not None and sum(source is not None for source in slot.entry.inputs) > 1:
        return attr.reduced()
    if any(term.mesh != attr.mesh for term in terms):
        return attr.reduced()
    owed = {dim for term in terms for dim, op in term.dist_attr.partial.items() if op == "sum"}
    if slot.entry is None:
        owed |= {dim for term in terms for dim in term.dist_attr.sharded_dims}
    elif len(terms) == 1 and not attr.partial and _refines(first, attr):
        return first
    return attr.with_partial(owed - {*attr.sharded_dims, *attr.partial})


def _refines(attr: DistAttr, coarser: DistAttr) -> bool:
    pairs = zip(attr.dims_mapping, coarser.dims_mapping, strict=True)
    return attr.reduction in (None, "sum") and all(fine[: len(coarse)] == coarse for fine, coarse in pairs)
