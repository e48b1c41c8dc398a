import numpy as np
import pytest
from scipy.special import log_softmax

import shardwise as sw
from shardwise import Shard
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


def reference(logits, labels):
    """Each row's loss, and the gradient of their sum."""
    counted, logs = labels != -100, log_softmax(logits.astype(float), axis=-1)
    chosen = np.arange(logits.shape[-1]) == labels[:, None]
    return -np.where(chosen, logs, 0).sum(-1), np.where(counted[:, None], np.exp(logs) - chosen, 0)


def check(logits, labels, layout):
    with np.errstate(all="ignore"):
        losses, gradient = reference(logits, labels)
        x = distribute(logits, layout, requires_grad=True)
        loss = sw.cross_entropy(x, labels)
        loss.backward()
        count = (labels != -100).sum()
        assert_same(loss, (losses.sum() / count).astype(logits.dtype))
        assert_same(x.grad, (gradient / max(count, 1)).astype(logits.dtype))
        assert_same(sw.cross_entropy(x, labels, reduction="none"), losses.astype(logits.dtype))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("labels", [[-100, -100, 0, 2, 1], [-100] * 5, [2], []])
def test_ignored_labels_and_empty_shards(labels):
    for mesh in world_meshes():
        for layout in all_layouts(mesh, 2):
            check(sample((len(labels), 3)), np.array(labels, int), layout)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("classes", "dtype"), [(4, float), (4, sw.bfloat16), (20_001, np.float32)])
def test_excluded_classes_and_garbage_in_ignored_rows(classes, dtype):
    logits = sample((4, classes), dtype)
    logits[0, : classes // 2 + 1], logits[1], logits[2, 0] = -np.inf, -np.inf, np.nan
    for layout in all_layouts(sw.init_mesh(), 2, partial=None):
        check(logits, np.array([classes - 1, -100, -100, 0]), layout)


@pytest.mark.ranks(2)
def test_a_nan_logit_or_an_excluded_label_shows_in_the_loss():
    for classes in (4, 40_000):
        logits = sample((2, classes), np.float32)
        logits[0, -1], logits[1, 0] = np.nan, -np.inf
        x = sw.shard_tensor(logits, sw.init_mesh(), [Shard(1)])
        with np.errstate(invalid="ignore"):
            assert_same(sw.cross_entropy(x, np.zeros(2, int), reduction="none"), np.float32([np.nan, np.inf]))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("labels_placement", [sw.Replicate(), Shard(0)])
def test_classes_are_never_gathered(labels_placement):
    mesh = sw.init_mesh()
    logits = sw.shard_tensor(sample((6, 500)), mesh, [Shard(1)], requires_grad=True)
    labels = sw.shard_tensor(sample(6, int), mesh, [labels_placement])
    with sw.comm_log() as log:
        sw.cross_entropy(logits, labels).backward()
    assert log.bytes_received < 500
    assert logits.grad.placements == (Shard(1),)
    if labels_placement == sw.Replicate():
        assert log.counts == {"all_reduce": 2}


@pytest.mark.ranks(2)
def test_a_label_out_of_range_is_refused_on_every_rank():
    logits = sw.shard_tensor(sample((2, 5)), sw.init_mesh(), [Shard(1)])
    with pytest.raises(IndexError, match="label 5 is out of range for the 5 classes"):
        sw.cross_entropy(logits, np.array([0, 5]))
