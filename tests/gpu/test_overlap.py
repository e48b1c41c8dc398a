"""A compiled step's transfers run on a stream of their own."""

from functools import partial

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.comm.gpu.streams import transfer_stream
from shardwise.graph.passes import schedule
from shardwise.optim import gradients
from tests.graph.test_overlap import gather_beside, trained
from tests.strict_cupy.nccl import STREAM
from tests.support import assert_same, sample

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(autouse=True)
def any_work_is_enough(monkeypatch):
    monkeypatch.setattr(schedule, "OVERLAPPED_FROM_WORK", 1)
    monkeypatch.setattr(gradients, "SMALL_BYTES", 1024)


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_step_gives_what_it_does_on_the_host(is_sharded, mesh, transport):
    host, _, _ = trained(mesh, partial, is_sharded=is_sharded, blocks=2)
    device, log, predicted = trained(mesh, sw.compile, is_sharded=is_sharded, blocks=2, device="cuda")
    assert log.events == predicted.events and any(node.beside for node in predicted.program.nodes)
    for found, expected in zip(device, host, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8)


def test_nccl_follows_the_earlier_kernels_and_the_later_ones_follow_it(mesh, pretend):
    gpu = pretend(count=2)
    x, y = (sw.shard_tensor(sample((4, 4)), mesh, [p]).to("cuda") for p in (Shard(0), Replicate()))
    x.reshard([Replicate()])
    gpu.order.clear()
    gpu.waits.clear()
    whole = sw.compile(gather_beside)(x, y)[1]
    own = transfer_stream().ptr
    assert (gpu.order, gpu.waits) == ([(own, STREAM), ("allGather", own), (STREAM, own)], [])
    assert_same(whole, sample((4, 4)) + 1)
