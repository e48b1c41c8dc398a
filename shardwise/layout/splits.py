"""How an axis is cut: parts differ by at most one element, and finer cuts nest in coarser ones."""

from functools import lru_cache

Box = tuple[range, ...]
"""A block of a tensor, as the global indices it covers on each axis."""


def part(length: int, count: int, index: int) -> range:
    return range(-(-index * length // count), -(-(index + 1) * length // count))


@lru_cache(maxsize=1024)
def parts(length: int, count: int) -> tuple[range, ...]:
    return tuple(part(length, count, index) for index in range(count))


def overlap(a: range, b: range) -> range:
    """The indices that two ranges of step 1 share."""
    return range(max(a.start, b.start), min(a.stop, b.stop))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def box_slices(box: Box) -> tuple[slice, ...]:
    return tuple(map(_as_slice, box))


def _as_slice(indices: range) -> slice:
    step = None if indices.step == 1 else indices.step
    if not indices:
        return slice(max(indices.start, 0), max(indices.start, 0))
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, step)
