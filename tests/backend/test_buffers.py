import numpy as np
import pytest

from shardwise.backend import buffers

MIB = 1024**2


def cycle(sizes):
    """The memory that stands behind one buffer of each size, taken one after another."""
    return [buffers.empty((size,), np.uint8).base for size in sizes]


def test_a_loop_over_several_sizes_soon_reuses_all_its_memory():
    buffers.release_memory()
    rounds = [cycle([MIB, 2 * MIB, 3 * MIB]) for _ in range(4)]
    assert rounds[0][0] is not rounds[1][0]
    assert all(old is new for old, new in zip(*rounds[-2:], strict=True))


def test_idle_memory_stays_within_the_peak_and_the_slack():
    buffers.release_memory()
    pool, sizes = buffers._pool, range(5 * MIB, 21 * MIB, MIB)
    cycle(sizes)
    assert pool.idle_bytes <= max(sizes)
    for _ in range(4):
        cycle(sizes)
    assert pool.idle_bytes <= max(sizes) + 32 * MIB
    buffers.release_memory()
    assert pool.idle_bytes == 0


def test_neighbouring_buffers_start_whole_kilobytes_apart():
    buffers.release_memory()
    # Once a larger block is freed, malloc serves these from the heap, one behind the other.
    np.empty(8 * MIB, np.uint8)
    blocks = [buffers.empty((MIB // 4,), np.uint8) for _ in range(8)]
    assert {block.ctypes.data % 1024 for block in blocks} == {0}


@pytest.mark.parametrize(
    "view_of",
    [lambda a: a[1:][::2].T, memoryview, lambda a: np.ndarray(8, np.int8, a), lambda a: a.view(np.recarray)],
)
def test_memory_stays_lent_while_any_view_of_it_lives(view_of):
    blocks = [buffers.empty((MIB,), np.uint8)]
    assert buffers.is_exclusive(blocks, 0)
    address, view = blocks[0].ctypes.data, view_of(blocks[0])
    assert not buffers.is_exclusive(blocks, 0)
    del blocks
    other = buffers.empty((MIB,), np.uint8)
    assert other.ctypes.data != address
    del view
    assert buffers.empty((MIB,), np.uint8).ctypes.data == address
