"""What a layout means, in plain NumPy for all ranks at once. It shares no arithmetic with shardwise."""

import functools
import math

import numpy as np

from shardwise import ProcessMesh

REDUCERS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
IDENTITIES = {"sum": 0.0, "max": -np.inf, "min": np.inf, "prod": 1.0}


def grid_mesh(shape):
    return ProcessMesh(np.arange(math.prod(shape)).reshape(shape))


@functools.cache
def _places(attr, shape):
    """For each rank: its slices of the whole, and which of the partial terms it holds."""
    mesh, places = attr.mesh, {}
    for rank, coordinate in zip(mesh.ranks, np.ndindex(mesh.shape), strict=True):

        def index_and_count(dims, coordinate=coordinate):
            index, count = 0, 1
            for dim in dims:
                index, count = index * mesh.shape[dim] + coordinate[dim], count * mesh.shape[dim]
            return index, count

        cuts = zip(shape, map(index_and_count, attr.dims_mapping), strict=True)
        slices = [slice(math.ceil(i * n / p), math.ceil((i + 1) * n / p)) for n, (i, p) in cuts]
        places[rank] = ((*slices, ...), *index_and_count(attr.partial))
    return places


def slices_of(attr, shape, rank):
    return _places(attr, tuple(shape))[rank][0][:-1]


def _term(whole, reduction, index, count):
    """Terms that all matter, and whose reduction is exact."""
    if count == 1:
        return whole
    if reduction == "sum":
        return whole * (index + 1 if index else 1 - sum(range(2, count + 1)))
    if reduction == "prod":
        return np.full_like(whole, 2) if index else whole / 2 ** (count - 1)
    loses = np.arange(whole.size).reshape(whole.shape) % count != index
    return whole + loses * (-1 if reduction == "max" else 1)


def scatter(whole, attr):
    """Every rank's block."""
    return {
        rank: np.asarray(_term(whole, attr.reduction, index, count))[where]
        for rank, (where, index, count) in _places(attr, whole.shape).items()
    }


def assemble(blocks, shape, attr):
    """The whole value. Blocks must have the layout's shapes, and replicas must be equal."""
    terms, seen = {}, {}
    for rank, (where, index, _) in _places(attr, tuple(shape)).items():
        term = terms.setdefault(index, np.full(shape, np.nan))
        assert np.shape(blocks[rank]) == term[where].shape, f"rank {rank} has a block of another shape"
        replica = seen.setdefault((index, repr(where)), blocks[rank])
        assert replica is blocks[rank] or np.array_equal(replica, blocks[rank]), "replicas differ"
        term[where] = blocks[rank]
    return functools.reduce(REDUCERS[attr.reduction or "sum"], terms.values())
