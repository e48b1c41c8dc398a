"""When the compiler loads, and what its cache survives."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.kernels import registry
from shardwise.kernels.cpu import jit
from shardwise.kernels.cpu.jit import compiled
from tests.support import assert_same, sample

SMALL_SCRIPT = """
import sys
import numpy as np
import shardwise as sw

mesh = sw.init_mesh()
x = sw.ones((2, 2, 16, 16), mesh, dtype=np.float32)
x.requires_grad = True
logits = sw.gelu(sw.layer_norm(sw.attention(x, x, x)))
sw.cross_entropy(logits, np.zeros((2, 2, 16), int)).backward()
sw.embedding(np.arange(3), sw.ones((5000, 64), mesh, dtype=np.float32))
large = sw.ones((300, 300), mesh, dtype=np.float64)
sw.softmax(large @ large + 2 * large)
assert "numba" not in sys.modules
"""

RACER = """
import sys
import numpy as np
from shardwise.kernels.cpu.jit import compiled

@compiled
def double(x):
    x[0] *= 2

for dtype in sys.argv[1:]:
    x = np.full(1, 21, dtype)
    double(x)
    assert x[0] == 42
"""


def test_small_or_float64_work_never_loads_the_compiler():
    subprocess.run([sys.executable, "-c", SMALL_SCRIPT], check=True, timeout=120)


@pytest.mark.slow
def test_processes_fill_one_cache_with_different_versions(tmp_path):
    (tmp_path / "racer.py").write_text(RACER)
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}

    def start(*dtypes):
        command = [sys.executable, tmp_path / "racer.py", *dtypes]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    for racer in [start("f4", "i8"), start("i8", "f4")]:
        racer.communicate(timeout=120)
        assert racer.returncode == 0
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 2
    reader = start("f4", "i8")
    assert reader.communicate(timeout=120)[0].count("data loaded") == 2
    assert reader.returncode == 0


def zero_the_machine_code(content):
    start = content.index(b"\x7fELF") if b"\x7fELF" in content else len(content) // 2
    return content[:start] + bytes(256) + content[start + 256 :]


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-20], zero_the_machine_code])
def test_a_damaged_cache_file_is_compiled_again_and_replaced(files, damage, tmp_path, monkeypatch):
    def increment(x):
        x[0] += 1

    def loads_from_disk():
        x = np.zeros(1)
        dispatcher = jit._compile.__wrapped__(increment, (numba.typeof(x),))
        dispatcher(x)
        assert x[0] == 1
        return bool(dispatcher.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert not loads_from_disk()
    (path,) = tmp_path.rglob(files)
    path.write_bytes(damage(path.read_bytes()))
    assert not loads_from_disk()
    assert loads_from_disk()


def test_a_loop_runs_where_no_cache_can_be_written(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only file system")

    @compiled
    def increment(x):
        x[0] += 1

    monkeypatch.setattr(os, "makedirs", refuse)
    x = np.zeros(1)
    increment(x)
    assert x[0] == 1


def test_each_kind_of_argument_gets_its_own_version():
    @compiled
    def last(out, arrays):
        out[0] = arrays[0][-1]

    out = np.zeros(1)
    for _ in range(2):
        for dtype in (np.float32, np.int32, np.uint16, sw.bfloat16):
            dense = np.arange(1, 7).astype(dtype)
            frozen = np.broadcast_to(dense[:4], 4)
            for array in (dense, dense[::2], dense[::-1], frozen):
                last(out, (array,))
                assert out[0] == (array.view(np.uint16) if dtype == sw.bfloat16 else array)[-1]


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_block_gives_the_same_with_fused_and_plain_kernels(monkeypatch):
    mesh = sw.init_mesh()

    def step():
        x = sw.shard_tensor(sample((2, 130, 128), "f"), mesh, None, requires_grad=True)
        scale = sw.shard_tensor(sample(128, "f"), mesh, None, requires_grad=True)
        w = sw.shard_tensor(sample((128, 3, 9, 32), "f") / 12, mesh, [Shard(2)], requires_grad=True)
        q, k, v = sw.einsum("bsd,dthe->tbhse", sw.layer_norm(x, scale, scale * 0.1), w)
        out = sw.gelu(sw.attention(q / 2, k[:, :3], v[:, :3], causal=True))
        sw.cross_entropy(out, sample((2, 9, 130), int), reduction="sum").backward()
        return out, x.grad, scale.grad / 100, w.grad / 10

    fused = step()
    monkeypatch.setattr(registry, "ACCELERATED_FROM_ELEMENTS", np.inf)
    for actual, expected in zip(fused, step(), strict=True):
        assert_same(actual, expected.numpy(), 1e-4)
