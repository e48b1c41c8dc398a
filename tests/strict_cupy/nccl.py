"""A double of cupy.cuda.nccl. It moves the data over MPI, and fails where NCCL would hang or corrupt it."""

import ctypes

import ml_dtypes
import numpy as np
from mpi4py import MPI

from tests.strict_cupy.state import gpu

NCCL_SUM, NCCL_PROD = 0, 1
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
_DTYPES = [
    np.dtype(code) for code in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16)
]
STREAM = 0x5EED

_group = None
_made = 0


def __getattr__(name):
    if name == "available":
        return gpu.has_nccl
    raise AttributeError(name)


class NcclError(RuntimeError):
    pass


def _may_fail(name):
    if gpu.nccl_fails_in == name:
        raise NcclError("NCCL_ERROR_UNHANDLED_CUDA_ERROR: unhandled cuda error")


def get_version():
    return 22703


def get_unique_id():
    """Names the rank that listens for the others. Half of the values do not fit a signed char."""
    global _made
    _may_fail("get_unique_id")
    _made += 1
    raw = bytes([MPI.COMM_WORLD.rank, _made % 256, *range(130, 256)])
    return tuple(np.frombuffer(raw, np.int8).tolist()) if gpu.version.startswith("13") else raw


def groupStart():
    global _group
    assert _group is None
    _group = []


def groupEnd():
    global _group
    calls, _group = _group, None
    sends = [comm.isend((data.dtype, data.copy()), peer) for is_send, comm, peer, data in calls if is_send]
    for is_send, comm, peer, data in calls:
        if not is_send:
            dtype, arrived = comm.recv(source=peer)
            assert (dtype, arrived.size) == (data.dtype, data.size), "a send and its receive differ"
            data[...] = arrived
    MPI.Request.waitall(sends)


def _memory(pointer, count, datatype):
    assert pointer and count
    return np.frombuffer(
        (ctypes.c_char * (count * _DTYPES[datatype].itemsize)).from_address(pointer), _DTYPES[datatype]
    )


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert type(commId) is (tuple if gpu.version.startswith("13") else bytes) and len(commId) == 128
        world, raw = MPI.COMM_WORLD, bytes(value % 256 for value in commId)
        assert raw[2:] == bytes(range(130, 256)), "the id was damaged on its way"
        root, tag, member = raw[0], raw[1], (rank, world.rank, gpu.number, ndev)
        if world.rank == root:
            members = sorted([member, *(world.recv(tag=tag) for _ in range(ndev - 1))])
            for _, other, *_ in members:
                if other != root:
                    world.send(members, other, tag)
        else:
            world.send(member, root, tag)
            members = world.recv(source=root, tag=tag)
        positions, ranks, gpus, sizes = zip(*members, strict=True)
        assert positions == tuple(range(ndev)) and set(sizes) == {ndev}
        assert len(set(gpus)) == ndev, "Duplicate GPU detected"
        self._comm = world.Create_group(world.group.Incl(ranks))
        gpu.calls["ncclCommInitRank"] += 1
        _may_fail("init")

    def abort(self):
        gpu.calls["abort"] += 1

    def _enter(self, name, stream):
        assert stream == (gpu.streams[-1].ptr if gpu.streams else STREAM), "not on the current stream"
        gpu.order.append((name, stream))
        gpu.calls[name] += 1
        gpu.busy = True

    def _collect(self, name, data, stream, *arguments):
        self._enter(name, stream)
        calls, blocks = zip(
            *self._comm.allgather(((name, data.size, data.dtype, arguments), data)), strict=True
        )
        assert len(set(calls)) == 1, f"ranks are in different collectives: {calls}"
        _may_fail(name)
        return blocks

    def _reduced(self, name, data, op, stream):
        first, *rest = self._collect(name, data, stream, op)
        for term in rest:
            first = (np.add, np.multiply)[op](first, term)
        return first

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        total = self._reduced("allReduce", _memory(sendbuf, count, datatype), op, stream)
        _memory(recvbuf, count, datatype)[...] = total

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        total = self._reduced(
            "reduceScatter", _memory(sendbuf, recvcount * self._comm.size, datatype), op, stream
        )
        _memory(recvbuf, recvcount, datatype)[...] = total.reshape(self._comm.size, -1)[self._comm.rank]

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        blocks = self._collect("allGather", _memory(sendbuf, count, datatype), stream)
        _memory(recvbuf, count * self._comm.size, datatype)[...] = np.concatenate(blocks)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._queue("send", _memory(sendbuf, count, datatype), peer, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._queue("recv", _memory(recvbuf, count, datatype), peer, stream)

    def _queue(self, name, data, peer, stream):
        assert _group is not None, "sends and receives that are not grouped can deadlock"
        assert 0 <= peer < self._comm.size
        self._enter(name, stream)
        _group.append((name == "send", self._comm, peer, data))
