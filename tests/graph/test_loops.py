"""What fused loops send, hold and compile, at the sizes where they come into use."""

import os
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest

import shardwise as sw
from benchmarks import programs
from shardwise import Partial, Shard
from shardwise.graph.codegen import native
from shardwise.graph.passes import fusion
from shardwise.graph.recording import recorder
from tests.support import assert_same, sample, slow, world_meshes


def loops(step):
    return [node for node in step.program.nodes if node.name == "loop"]


def by_blocks(array, mesh, **options):
    return sw.shard_tensor(array, mesh, [Shard(axis % array.ndim) for axis in range(mesh.ndim)], **options)


def nine_points(u):
    return sum(np.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) / 9


@pytest.mark.ranks(4)
def test_a_stencil_takes_one_exchange_of_its_halo_with_the_corners():
    u = sample((200, 100))
    x, step = by_blocks(u, sw.init_mesh((2, 2))), sw.compile(nine_points)
    with sw.comm_log() as log:
        result = step(x)
    assert len(step.program.nodes) == len(log.events) == 1
    assert log.bytes_received == 8 * (2 * 100 + 2 * 50 + 4) == sw.explain(nine_points, x).bytes_received
    np.testing.assert_array_equal(result.numpy(), nine_points(u))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("rows", [3, 6])
def test_a_halo_that_is_wider_than_the_shards(mesh, rows):
    def far(u):
        return np.roll(u, 2, 0) * 2 + np.pad(u, ((3, 0), (0, 0)))[:-3]

    u, step = sample((rows, 6000)), sw.compile(far)
    np.testing.assert_array_equal(step(by_blocks(u, mesh)).numpy(), far(u))
    assert len(loops(step)) == 1


@pytest.mark.ranks(4)
@pytest.mark.parametrize("rows", [3, 7])
def test_a_small_stencil_with_remainders_takes_one_exchange(mesh, rows):
    def wrapped(u):
        return (np.roll(u, 1, 0) % 1.5 + np.roll(u, -1, 0) // 0.75) - np.fmod(u, 2.5)

    # Quarters, so that the terms add up exactly.
    terms = (sample((4, rows, 5)) * 16).round() / 4
    u, step = terms.sum(axis=0), sw.compile(wrapped)
    x = by_blocks(u, mesh)
    with sw.comm_log() as log:
        result = step(x)
    np.testing.assert_array_equal(result.numpy(), wrapped(u))
    assert len(loops(step)) == len(step.program.nodes) == 1
    assert len(log.events) == 1

    partial_sum = sw.from_local(terms[sw.rank()], mesh, [Partial()], shape=u.shape)
    np.testing.assert_array_equal(step(partial_sum).numpy(), wrapped(u))
    split_sum = sw.compile(lambda x: wrapped(x.reshard([Shard(0)])))
    np.testing.assert_array_equal(split_sum(partial_sum).numpy(), wrapped(u))
    assert len(loops(split_sum)) == 1


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "name", [name if name in ("Jacobi", "k-means") else slow(name) for name in programs.PROGRAMS]
)
def test_the_benchmarks_programs(name):
    program, mesh = programs.PROGRAMS[name], world_meshes()[-1]
    most = {1: 20_001, 2: 151, 3: 31}[len(program.shapes[0])]
    inputs = [program.rows(at, slice(most)) for at in range(len(program.shapes))]
    given = [by_blocks(x, mesh) if cut else x for x, cut in zip(inputs, program.split, strict=True)]
    given = [sw.shard_tensor(x, mesh) if type(x) is np.ndarray else x for x in given]
    step = sw.compile(program.function)
    assert_same(step(*given), program.function(*inputs))
    assert loops(step)


@pytest.mark.ranks(3)
def test_an_iteration_of_conjugate_gradients_reduces_two_numbers(mesh):
    b = by_blocks(sample((150, 150)), mesh)
    with sw.comm_log() as log:
        sw.compile(programs.conjugate_gradients)(b)
    assert log.counts["all_reduce"] <= 2 * programs.ITERATIONS


@pytest.mark.skipif("pow" not in native.vector_functions(), reason="the C library has no SIMD pow")
def test_broadcasts_never_reach_memory(mesh):
    given = [sw.shard_tensor(abs(sample(shape)), mesh) for shape in ((1500, 3), (1500,))]
    step = sw.compile(programs.gravity)
    step(*given)
    tracemalloc.start()
    step(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    one_pair_array = 1500 * 1500 * 8
    assert max(peak, sw.explain(programs.gravity, *given).peak_bytes) < one_pair_array / 50


def test_a_running_total_does_not_keep_its_terms(mesh):
    b = by_blocks(sample((150, 150)), mesh)
    assert sw.explain(programs.conjugate_gradients, b).peak_bytes < 6.5 * b.nbytes


@pytest.mark.ranks(3)
def test_gradients_are_fused_too(mesh):
    def gradient(u):
        u.grad = None
        (
            (u[2:, 1:-1] + u[:-2, 1:-1] - 2 * u[1:-1, 1:-1]) ** 2 * np.roll(u, 1, 0)[1:-1, 1:-1]
        ).sum().backward()
        return u.grad

    u, step = by_blocks(sample((160, 130)), mesh, requires_grad=True), sw.compile(gradient)
    assert_same(step(u), gradient(u).numpy())
    assert len(step.program.nodes) < step.program.op_counts.total() / 2


def test_loops_are_listed_and_timed(mesh):
    step, x = sw.compile(lambda x: x * x + 1), by_blocks(sample((200, 100)), mesh)
    with sw.profile() as profile:
        step(x)
    assert step.program.op_counts == {"multiply": 1, "add": 1}
    assert [line.split("(")[0] for line in str(step.program).splitlines()[1:4]] == [
        "%1 = loop",
        "    %2 = multiply",
        "    %1 = add",
    ]
    assert "loop" in str(profile)


def test_a_function_compiles_a_bounded_number_of_loops(mesh, monkeypatch):
    for module in (fusion, recorder):
        monkeypatch.setattr(module, "MOST_STRUCTURES", 2)

    def chain(x, length):
        for _ in range(length):
            x = x * 2
        return x

    step, u, counts = sw.compile(chain), sample((200, 100)), []
    for length in (2, 3, 4, 2):
        assert_same(step(by_blocks(u, mesh), length), chain(u, length))
        counts.append(len(loops(step)))
    assert counts == [1, 1, 0, 1]


SCRIPT = """
import sys, numpy as np, shardwise as sw
length, factor = int(sys.argv[1]), float(sys.argv[2])
x = sw.shard_tensor(np.arange(float(length)), sw.init_mesh(), [sw.Shard(0)])
assert (sw.compile(lambda x: x * factor + x)(x).numpy() == np.arange(length) * (factor + 1)).all()
print("llvmlite" in sys.modules or "numba" in sys.modules)
"""


@pytest.mark.slow
def test_the_disk_cache_serves_other_lengths_and_factors_and_survives_damage(tmp_path):
    environment = {**os.environ, "SHARDWISE_CACHE_DIR": str(tmp_path)}
    run = partial(subprocess.check_output, env=environment, text=True, timeout=120)

    def files():
        return {path: (path.stat().st_ino, path.stat().st_size) for path in tmp_path.iterdir()}

    assert run([sys.executable, "-c", SCRIPT, "100", "2"]) == "False\n" and not files()
    run([sys.executable, "-c", SCRIPT, "20000", "2"])
    first = files()
    run([sys.executable, "-c", SCRIPT, "90001", "0.5"])
    assert first and files() == first
    for path in first:
        path.write_bytes(path.read_bytes()[:-9])
    run([sys.executable, "-c", SCRIPT, "20000", "2"])
    assert [size for _, size in files().values()] == [size for _, size in first.values()]
