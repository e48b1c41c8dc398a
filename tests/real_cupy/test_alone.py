"""shardwise on the real CuPy's own arrays."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

import shardwise as sw
from shardwise.comm.gpu.stalls import StallWatch
from shardwise.comm.gpu.streams import transfer_stream
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import train_step
from shardwise.examples.llama import Llama
from shardwise.graph.passes import schedule
from shardwise.kernels.cuda import launch
from shardwise.launch.doctor import check_gpus
from tests.gpu.test_training import TOKENS, compiled_trainer, trainer
from tests.graph.test_overlap import gather_beside
from tests.launch.jobs import eventually
from tests.op_table.harness import all_rows
from tests.real_cupy import driver
from tests.real_cupy.rows import is_refusal, outcome, variants
from tests.support import all_layouts, distribute

cupy = driver.cupy


@pytest.mark.parametrize("name", all_rows())
def test_row_in_every_dtype_that_the_cpu_takes(name, mesh):
    ran = 0
    for dtype, arguments in variants(name):
        try:
            expected = outcome(name, arguments, mesh, "cpu")
        except Exception:
            continue
        ran += 1
        waits = driver.count("host_waits")
        try:
            assert outcome(name, arguments, mesh, "cuda") == expected
        except Exception as error:
            # Once it has read a value, a row may go astray on zeros. test_in_step.py gives it true ones.
            is_astray = driver.count("host_waits") > waits and isinstance(
                error, ValueError | IndexError | AssertionError
            )
            if not is_astray and not is_refusal(name, dtype, error):
                error.add_note(f"in {dtype}")
                raise
    assert ran


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, sw.bfloat16], ids=["float32", "float16", "bfloat16"]
)
@pytest.mark.parametrize("family", [GPT2, Llama])
def test_the_host_never_waits_in_a_training_step(family, dtype):
    model, optimizer = trainer(family, "cuda", dtype=dtype)
    waits, launches = driver.count("host_waits"), driver.count("launches")
    train_step(model, optimizer, TOKENS, micro_batches=2)
    assert driver.count("host_waits") == waits
    assert driver.count("launches") > launches


def test_the_host_never_waits_in_a_compiled_step():
    step = compiled_trainer("cuda")
    waits = driver.count("host_waits")
    *_, loss = [step() for _ in range(4)]
    assert driver.count("host_waits") == waits
    loss.item()
    assert driver.count("host_waits") > waits


VIEWS_WITHOUT_A_BASE = {
    "DLPack": cupy.from_dlpack,
    "as_strided": lambda t: cupy.lib.stride_tricks.as_strided(t, t.shape, t.strides),
    "a view of as_strided": lambda t: cupy.lib.stride_tricks.as_strided(t, t.shape, t.strides)[:],
    "a pointer": lambda t: cupy.ndarray(t.shape, t.dtype, t.data + 0),
    "the array interface": lambda t: cupy.asarray(
        SimpleNamespace(__cuda_array_interface__=t.__cuda_array_interface__)
    ),
}


def address_after_a_write(x):
    x += 1
    with x.edit_local() as block:
        return block.data.ptr


@pytest.mark.parametrize("way", VIEWS_WITHOUT_A_BASE)
def test_a_write_copies_memory_that_is_anothers(mesh, way):
    theirs = cupy.zeros(2**18)
    x = sw.from_local(VIEWS_WITHOUT_A_BASE[way](theirs), mesh, shape=theirs.shape)
    assert address_after_a_write(x) != theirs.data.ptr


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.reshape(2, -1), lambda t: t[1:]])
def test_a_write_reuses_memory_that_nothing_else_sees(mesh, view):
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        x = sw.from_local(view(cupy.zeros(2**18)), mesh, shape=view(np.zeros(2**18)).shape)
    before = x.local.data.ptr
    assert address_after_a_write(x) == before


def test_doctor_names_what_a_gpu_lacks(mesh, monkeypatch, capsys):
    def no_headers(source, options=(), **how):
        return driver.compile_now(source, options, **{**how, "use_toolkit_headers": False})

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.setattr(cupy.cuda.compiler, "_compile_module_with_cache", no_headers)
    cupy.clear_memo()
    launch._compiled.cache_clear()
    assert not check_gpus(mesh)
    assert re.search(r"it needs NVRTC and CUDA's headers; .*\[cuda12\].*cuda_fp16.h", capsys.readouterr().out)


@pytest.mark.ranks(3)
def test_transfers_and_a_split_training_step(mesh):
    for source, target in itertools.product(all_layouts(mesh, 2), repeat=2):
        x = distribute(np.ones((5, 4), sw.bfloat16), source).to("cuda").reshard(target)
        assert (type(x.local), x.local.shape) == (cupy.ndarray, x.to("cpu").local.shape)
    for shape, options in [((3, 1), {"fully_sharded": True}), ((1, 3), {"sequence_parallel": True})]:
        assert train_step(*trainer(GPT2, "cuda", shape, **options), TOKENS).device == "cuda"


@pytest.mark.ranks(3)
def test_a_transfer_on_a_stream_of_its_own(mesh, monkeypatch):
    monkeypatch.setattr(schedule, "OVERLAPPED_FROM_WORK", 1)
    x, y = (sw.ones((4, 4), mesh, [p], device="cuda") for p in (sw.Shard(0), sw.Replicate()))
    transfer_stream.cache_clear()
    assert sw.compile(gather_beside)(x, y)[1].local.shape == (4, 4)
    assert transfer_stream.cache_info().currsize == 1


def test_the_watch_on_nccls_stream_sees_events_arrive():
    stalls = StallWatch(cupy.cuda, comm=None)
    stalls.expect(step=None)
    eventually(lambda: not stalls.pending)
    assert not stalls.pending
