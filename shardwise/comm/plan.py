"""The reshard planner: any layout to any layout, in at most one reduction and one exchange. Pure."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardwise.comm.tiling import (
    Parts,
    Region,
    indices_over,
    kept_lengths,
    positions_in,
    shared_counts,
    shared_regions,
    tiling,
)
from shardwise.layout import DistAttr, ProcessMesh, Shape, TensorSpec, box_shape, part, resized

# Up to this size, two ranks finish an allreduce sooner by swapping whole terms than halves.
SWAP_TERMS_BYTES = 2 * 1024**2
_PACKED_ALIGNMENT = 8


@dataclass(frozen=True)
class Transfer:
    """Bring a tensor from its layout to `target`.

    With `wanted`, the ranks ask for those indices of the source and not for balanced parts, which is how
    slices and shifts move. With `held`, the source's own parts are not the balanced ones.

    With `halo`, a rank leaves out what it holds: its new block joins what it wants before and after its own
    part of that axis. The layout must stay as it is, and the other axes must be wanted as they are held.

    With `messages`, each a sender, a receiver and a count, ranks swap stretches of flat buffers that they
    pack themselves (see `packed_places`). The source only stands for all that is sent.
    """

    source: TensorSpec
    target: DistAttr
    wanted: Parts | None = None
    held: Parts | None = None
    halo: int | None = None
    messages: tuple[tuple[int, int, int], ...] | None = None
    members: tuple[Transfer, ...] = ()
    """Those that it stands for, if it is `bundled`."""

    def held_shape(self, rank: int) -> Shape:
        return box_shape(tiling(self.source.shape, self.source.attr, self.held).box(rank))

    def __str__(self) -> str:
        if self.members:
            return "; ".join(map(str, self.members))
        where = "" if self.target.mesh == self.source.mesh else f" on {self.target.mesh}"
        window = "" if self.wanted is None else f", indices {_summary(self.wanted)}"
        halo = "" if self.halo is None else f", halo along axis {self.halo}"
        if self.messages is not None:
            return f"halos of {self.source.nbytes:,} bytes in all"
        return f"{self.source} -> {self.target}{where}{window}{halo}"


@dataclass(frozen=True)
class Message:
    """What one rank sends to a peer and receives from it: slices of its old block and of its new one."""

    peer: int
    send: Region | None
    receive: Region | None


@dataclass(frozen=True)
class Step:
    """One rank's share of a reduction or an exchange."""

    transfer: Transfer = field(repr=False)
    kind: str
    """all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, scatter, send_recv; or local."""
    mesh_dims: tuple[str, ...]
    group: tuple[int, ...]
    """All ranks that take this step together."""
    rank: int
    messages: tuple[Message, ...]
    keep: tuple[Region, Region] | None
    """What stays on this rank, as slices of its old block and of its new one."""
    shape: Shape | None
    """Of the new block; None where the rank is not in the target mesh."""
    reduction: str | None
    """The op that reduces terms, or whose identity fills what an exchange leaves unwritten."""
    bytes_received: int
    members: tuple[Step, ...] = field(default=(), repr=False)
    """Of a bundle, the steps that it stands for. Its own regions are those of their blocks once packed."""

    @cached_property
    def digest(self) -> int:
        """Equal on two ranks only if they ask for the same thing."""
        transfer = self.transfer
        meshes = (transfer.source.mesh.ranks, transfer.source.mesh.shape, transfer.target.mesh.ranks)
        text = repr(
            (
                self.kind,
                str(transfer),
                meshes,
                transfer.wanted,
                transfer.held,
                transfer.messages,
                transfer.source.device,
            )
        )
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    @cached_property
    def swaps_terms(self) -> bool:
        """Whether an allreduce sends whole terms in one round, and not pieces in two."""
        size, itemsize = math.prod(self.shape or ()), self.transfer.source.dtype.itemsize
        return _swaps_terms(size, itemsize, len(self.group))


def plan_transfer(transfer: Transfer, rank: int) -> tuple[Step, ...]:
    """What `rank` does, in order. Empty if it keeps its block as it is, or takes no part."""
    if transfer.members:
        return _bundle_steps(transfer, rank)
    steps = (stage.step(rank) for stage in _stages(transfer))
    return tuple(step for step in steps if step is not None)


@lru_cache(maxsize=4096)
def transfer_cost(transfer: Transfer) -> int:
    """The bytes that all ranks together receive; an allreduce counts as scatter plus gather."""
    if transfer.members:
        return sum(map(transfer_cost, transfer.members))
    return sum(stage.total for stage in _stages(transfer)) * transfer.source.dtype.itemsize


def reshard_cost(source: TensorSpec, target: DistAttr) -> int:
    """`transfer_cost` for a plain reshard. The solver asks often, so the usual case makes no plan."""
    attr, mesh = source.attr, target.mesh
    if target is attr:
        return 0
    if attr.partial or target.partial or attr.mesh != mesh or not source.shape:
        return transfer_cost(Transfer(source, target))
    axes = zip(source.shape, attr.dims_mapping, target.dims_mapping, strict=True)
    kept = reduce(np.multiply, [kept_lengths(mesh.shape, *axis) for axis in axes])
    wanted = source.size * mesh.size() // mesh.count(target.sharded_dims)
    return (wanted - int(kept.sum())) * source.dtype.itemsize


class BundleKind(NamedTuple):
    name: str
    mesh: ProcessMesh
    dims: tuple[int, ...]
    dtype: np.dtype
    device: str


@lru_cache(maxsize=4096)
def bundle_kind(transfer: Transfer) -> BundleKind | None:
    """Equal for transfers that can be `bundled`: they only gather, or only sum and scatter."""
    spec, source, target = transfer.source, transfer.source.attr, transfer.target
    if transfer != Transfer(spec, target) or source.mesh != target.mesh or not transfer_cost(transfer):
        return None
    coarse, fine = sorted((source, target), key=lambda attr: len(attr.sharded_dims))
    dims = tuple(sorted({*fine.sharded_dims} - {*coarse.sharded_dims}))
    axes = zip(coarse.dims_mapping, fine.dims_mapping, strict=True)
    if not dims or any(own[: len(shared)] != shared for shared, own in axes):
        return None
    owed = {**target.partial, **dict.fromkeys(dims if coarse is source else (), "sum")}
    if dict(source.partial) != owed or len(_stages(transfer)) > 1:
        return None
    name = "reduce_scatter" if coarse is source else "all_gather"
    dims = tuple(dim for dim in dims if source.mesh.shape[dim] > 1)
    return BundleKind(name, spec.mesh, dims, spec.dtype, spec.device)


def bundled(members: Sequence[Transfer]) -> Transfer:
    """One transfer in the place of several of one kind. Its source stands for the first group's blocks."""
    kind = bundle_kind(members[0])
    assert kind is not None
    is_gather, first = kind.name == "all_gather", kind.mesh.ranks[0]
    whole = [m.source.with_attr(m.target) if is_gather else m.source for m in members]
    length = sum(math.prod(spec.local_shape(first)) for spec in whole)
    split, joined = (
        DistAttr(kind.mesh, [kind.dims]),
        DistAttr(kind.mesh, [-1], () if is_gather else kind.dims),
    )
    source, target = (split, joined) if is_gather else (joined, split)
    return Transfer(TensorSpec((length,), source, kind.dtype, kind.device), target, members=tuple(members))


def pieces_by_rank(step: Step) -> dict[int, Region]:
    """Where each rank's part lies in the large block of a gather or reduce-scatter, unless it is empty."""
    is_gather = step.kind == "all_gather"
    regions = {message.peer: message.receive if is_gather else message.send for message in step.messages}
    regions[step.rank] = step.keep and step.keep[is_gather]
    return {rank: region for rank, region in regions.items() if region is not None}


def _bundle_steps(transfer: Transfer, rank: int) -> tuple[Step, ...]:
    members = tuple(step for member in transfer.members for step in plan_transfer(member, rank))
    if not members:
        return ()
    first, pieces = members[0], [pieces_by_rank(member) for member in members]
    counts = [
        sum(math.prod(cut.stop - cut.start for cut in own[peer]) for own in pieces if peer in own)
        for peer in first.group
    ]
    ends = zip(first.group, counts, accumulate(counts), strict=True)
    places = {peer: (slice(end - count, end),) for peer, count, end in ends}
    mine, own = places.pop(rank), (slice(0, counts[first.group.index(rank)]),)
    if first.kind == "all_gather":
        keep, length = (own, mine), sum(counts)
        messages = tuple(Message(peer, own, place) for peer, place in places.items())
    else:
        keep, length = (mine, own), own[0].stop
        messages = tuple(Message(peer, place, own) for peer, place in places.items())
    received = sum(member.bytes_received for member in members)
    changes = {"messages": messages, "keep": keep, "shape": (length,), "bytes_received": received}
    return (replace(first, transfer=transfer, members=members, **changes),)  # type: ignore[arg-type]


@lru_cache(maxsize=512)
def _stages(transfer: Transfer) -> tuple[_Reduce | _Exchange | _Listed, ...]:
    if transfer.messages is not None:
        return (_Listed(transfer),)
    source, target = transfer.source.attr, transfer.target
    plain = transfer.wanted is None and transfer.held is None and transfer.halo is None
    same_grid = _same_grid(source, target)
    kept = set(target.partial) if same_grid and source.reduction == target.reduction else set()
    owed = tuple(dim for dim in source.partial if dim not in kept and source.mesh.shape[dim] > 1)
    start = source.with_partial(kept & set(source.partial), source.reduction)
    if not owed:
        return () if plain and start is target else (_Exchange(transfer, start),)
    middle = start if transfer.held else _after_reduction(transfer, start, owed, plain and same_grid)
    reduction = _Reduce(transfer, middle, owed)
    return (reduction,) if plain and middle is target else (reduction, _Exchange(transfer, middle))


def _same_grid(source: DistAttr, target: DistAttr) -> bool:
    return source.mesh.shape == target.mesh.shape and source.mesh.ranks == target.mesh.ranks


def _after_reduction(
    transfer: Transfer, start: DistAttr, owed: tuple[int, ...], towards_target: bool
) -> DistAttr:
    """Where the reduction leaves the data: cut as finely as the target allows, since cutting is free."""
    shape, target = transfer.source.shape, transfer.target
    mapping = list(start.dims_mapping)
    if towards_target:
        taken = {*start.sharded_dims, *start.partial}
        for axis, dims in enumerate(target.dims_mapping):
            mapping[axis] += tuple(dim for dim in dims if dim not in taken)
    middle = start.with_mapping(mapping)
    unscattered = tuple(dim for dim in owed if dim not in middle.sharded_dims)
    arrived = towards_target and _effective(middle) == _effective(target)
    if not unscattered or not shape or (arrived and unscattered == owed):
        return middle
    # An exchange follows anyway, so each element is reduced on one rank only.
    # Of the axes that are long enough to share that work, take the one that leaves the least to exchange.
    lengths = [length // middle.part_count(axis) for axis, length in enumerate(shape)]
    enough = min(max(lengths), start.mesh.count(unscattered))
    options = [
        start.with_mapping([*mapping[:axis], mapping[axis] + unscattered, *mapping[axis + 1 :]])
        for axis, length in enumerate(lengths)
        if length >= enough
    ]
    return min(options, key=lambda option: _Exchange(transfer, option).total)


def _effective(attr: DistAttr) -> tuple[tuple[int, ...], ...]:
    """The dims_mapping without mesh dims of one rank, which cut nothing."""
    return tuple(tuple(dim for dim in dims if attr.mesh.shape[dim] > 1) for dims in attr.dims_mapping)


def _swaps_terms(size: int, itemsize: int, ranks: int) -> bool:
    return size * itemsize <= SWAP_TERMS_BYTES if ranks == 2 else size <= 2 and ranks <= 8


def _names(attr: DistAttr, dims: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(attr.mesh.dim_names[dim] for dim in dims)


def _summary(wanted: Parts) -> str:
    axes = (":" if axis is None else f"{axis[0].start}:{axis[-1].stop}:{axis[0].step}" for axis in wanted)
    return f"[{', '.join(axes)}]"


def _closed_up(region: Region, axis: int, gap: slice) -> Region:
    """Where `region` lies once `gap` is cut out of the axis."""
    cut = region[axis]
    shift = gap.stop - gap.start if cut.start >= gap.stop else 0
    return (*region[:axis], slice(cut.start - shift, cut.stop - shift), *region[axis + 1 :])


def packed_places(transfer: Transfer, rank: int, sent: bool) -> tuple[dict[int, slice], int]:
    """By peer, where a listed message lies in the buffer that a rank sends or receives; and its length."""
    places, length = {}, 0
    for sender, receiver, count in transfer.messages or ():
        if rank == (sender if sent else receiver):
            places[receiver if sent else sender] = slice(length, length + count)
            length += count + -count % _PACKED_ALIGNMENT
    return places, length


class _Listed:
    """Ranks with nothing to send or receive take part too, so that all choose a transport together."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer, self.total = transfer, transfer.source.size

    def step(self, rank: int) -> Step | None:
        transfer, mesh = self.transfer, self.transfer.source.mesh
        if rank not in mesh:
            return None
        sends, (receives, length) = (
            packed_places(transfer, rank, True)[0],
            packed_places(transfer, rank, False),
        )
        pairs = [
            zip(mesh.coordinate(a), mesh.coordinate(b), strict=True) for a, b, _ in transfer.messages or ()
        ]
        dims = tuple(sorted({dim for pair in pairs for dim, (a, b) in enumerate(pair) if a != b}))
        messages = tuple(
            Message(peer, *((side[peer],) if peer in side else None for side in (sends, receives)))
            for peer in sorted({*sends, *receives})
        )
        received = sum(place.stop - place.start for place in receives.values())
        group, names = mesh.group(rank, dims), _names(transfer.target, dims)
        return Step(transfer, "all_to_all", names, group, rank, messages, None, (length,), None, received)


class _Reduce:
    """Each rank of a group reduces its new block, which lies within the block that all of them hold."""

    def __init__(self, transfer: Transfer, result: DistAttr, dims: tuple[int, ...]) -> None:
        self.transfer, self.dims = transfer, dims
        self.before = tiling(transfer.source.shape, transfer.source.attr, transfer.held)
        self.after = tiling(transfer.source.shape, result, transfer.held)
        self.scatters = dims[0] in result.sharded_dims
        ranks = result.mesh.count(dims)
        received = int(self.after.volumes.sum()) * (ranks - 1)
        self.total = received if self.scatters else 2 * received // ranks

    def step(self, rank: int) -> Step | None:
        source = self.transfer.source
        if rank not in source.mesh:
            return None
        group = source.mesh.group(rank, self.dims)
        held, block = self.before.box(rank), self.after.box(rank)
        keep = shared_regions(held, block)
        size = math.prod(box_shape(block))
        received = size * (len(group) - 1)
        messages = tuple(
            Message(
                peer, shared_regions(held, self.after.box(peer))[0] if self.scatters else keep[0], keep[1]
            )
            for peer in group
            if peer != rank
        )
        if not self.scatters and not _swaps_terms(size, source.dtype.itemsize, len(group)):
            received = size + len(part(size, len(group), group.index(rank))) * (len(group) - 2)
        return Step(
            transfer=self.transfer,
            kind="reduce_scatter" if self.scatters else "all_reduce",
            mesh_dims=_names(source.attr, self.dims),
            group=group,
            rank=rank,
            messages=messages,
            keep=keep,
            shape=box_shape(block),
            reduction=source.attr.reduction,
            bytes_received=received * source.dtype.itemsize,
        )


class _Exchange:
    """Each rank fetches what it lacks from one replica of the source: its own, if it is part of one.

    Nothing crosses a mesh dim that is partial in the target. There a rank keeps what it has, or, where the
    source is replicated, the first rank keeps the value; the rest is the reduction's identity.
    """

    def __init__(self, transfer: Transfer, source: DistAttr) -> None:
        self.transfer = transfer
        spec, target = transfer.source, transfer.target
        self.before = tiling(spec.shape, source, transfer.held)
        self.after = tiling(spec.shape, target, transfer.wanted)
        self.same_grid = _same_grid(source, target)
        fresh = [dim for dim in target.partial if dim not in source.partial and target.mesh.shape[dim] > 1]
        self.fill = target.reduction if fresh else None
        self.padded = [dim for dim in fresh if self.same_grid and dim in source.sharded_dims]
        self.active = indices_over(target.mesh, [dim for dim in fresh if dim not in self.padded]) == 0

        apart = [dim for dim in range(source.mesh.ndim) if dim not in source.sharded_dims] + self.padded
        self.replica = indices_over(source.mesh, apart)
        at_source = positions_in(source.mesh, target.mesh)
        in_turn = np.arange(target.mesh.size()) % source.mesh.count(apart)
        self.reads = np.where(at_source >= 0, self.replica[at_source], in_turn)
        own = shared_counts(self.before.spans[..., at_source], self.after.spans) * (at_source >= 0)
        wanted = int(self.after.volumes[self.active].sum()) // source.mesh.count(self.padded)
        self.total = wanted - int(own[self.active].sum())

    @cached_property
    def _pattern(self) -> tuple[str, tuple[int, ...]]:
        """The kind of exchange, and the dims of the source's mesh that it crosses."""
        source, target = self.before.attr, self.after.attr
        if self.total == 0:
            return "local", ()
        if not self.same_grid:
            dims = tuple(range(source.mesh.ndim))
            if source.mesh.size() == 1 and target.mesh.size() > 1:
                return ("scatter" if any(_effective(target)) else "broadcast"), dims
            if set(source.mesh.ranks) != set(target.mesh.ranks):
                return "send_recv", dims
            all_differ = source.mesh.count(source.sharded_dims) == source.mesh.size()
            all_want_all = not (any(_effective(target)) or self.fill or self.transfer.wanted)
            return ("all_gather" if all_differ and all_want_all else "all_to_all"), dims
        crossed: list[int] = []
        gathers = self.fill is None
        for axis, (old, new) in enumerate(zip(_effective(source), _effective(target), strict=True)):
            custom = any(side and side[axis] for side in (self.transfer.wanted, self.transfer.held))
            shared = 0
            while not custom and shared < min(len(old), len(new)) and old[shared] == new[shared]:
                shared += 1
            crossed += [dim for dim in old[shared:] if dim not in self.padded]
            gathers = gathers and not custom and (shared == len(new) or shared == len(old))
        gathers = gathers and not set(crossed) & set(target.sharded_dims)
        return ("all_gather" if gathers else "all_to_all"), tuple(sorted(crossed))

    def step(self, rank: int) -> Step | None:
        before, after = self.before, self.after
        if rank not in before.mesh and rank not in after.mesh:
            return None
        sends: dict[int, Region] = {}
        receives: dict[int, Region] = {}
        received = 0
        if rank in before.mesh:
            at, held = before.mesh.position(rank), before.box(rank)
            counts = shared_counts(before.spans[..., at, None], after.spans)
            for position in np.flatnonzero(counts * self.active * (self.reads == self.replica[at])):
                peer = after.mesh.ranks[position]
                sends[peer] = shared_regions(held, after.box(peer))[0]
        block = after.box(rank) if rank in after.mesh else None
        if block is not None and self.active[at := after.mesh.position(rank)]:
            counts = shared_counts(before.spans, after.spans[..., at, None]) * (
                self.replica == self.reads[at]
            )
            for position in np.flatnonzero(counts):
                peer = before.mesh.ranks[position]
                receives[peer] = shared_regions(before.box(peer), block)[1]
                received += int(counts[position]) * (peer != rank)
        keep = (sends.pop(rank), receives.pop(rank)) if rank in sends else None
        shape = None if block is None else box_shape(block)
        if block is not None and (axis := self.transfer.halo) is not None:
            gap = shared_regions(before.box(rank), block)[1][axis]
            receives = {peer: _closed_up(region, axis, gap) for peer, region in receives.items()}
            keep, shape = None, resized(box_shape(block), axis, len(block[axis]) - (gap.stop - gap.start))

        # Peers that want the same region come in a row, so that it is packed once.
        peers = sorted(
            {*sends, *receives}, key=lambda peer: ([cut.start for cut in sends.get(peer, ())], peer)
        )
        kind, dims = self._pattern
        if self.same_grid:
            group = before.mesh.group(rank, dims)
        else:
            group = tuple(sorted({*before.mesh.ranks, *after.mesh.ranks}))
        return Step(
            transfer=self.transfer,
            kind=kind,
            mesh_dims=_names(before.attr, dims),
            group=group,
            rank=rank,
            messages=tuple(Message(peer, sends.get(peer), receives.get(peer)) for peer in peers),
            keep=keep,
            shape=shape,
            reduction=self.fill,
            bytes_received=received * self.transfer.source.dtype.itemsize,
        )
