"""Matching one rank's failed calls with another's results, for two ranks in one process."""

import random
from functools import reduce

from shardwise.comm.attempts import REMEMBERED, Attempts, merged

BOTH = (0, 1)


def pair():
    return Attempts(0, [0, 0]), Attempts(1, [0, 0])


def swap(*ranks):
    """The errors that could not be matched."""
    for rank in ranks:
        rank.swaps[1 - rank.rank] += 1
    told = [(rank.rank, *item) for rank in ranks for item in rank.notices(BOTH).items()]
    return [error for sender, peer, notice in told if (error := ranks[peer].hear(sender, notice))]


def test_origins_are_sets():
    rng = random.Random(0)
    serials = rng.sample(range(1, 300), 40)
    newest, bits = reduce(merged, [(serial, 1) for serial in serials], None)
    assert {newest - bit for bit in range(300) if bits >> bit & 1} == set(serials)
    assert merged((1, 1), (1 + REMEMBERED, 1)) == (1 + REMEMBERED, 1)


def test_only_the_result_of_the_failed_call_is_spoiled():
    lucky, unlucky = pair()
    lucky.add(b"cholesky", BOTH)
    lucky.add(b"embedding", (0,))
    results = [lucky.add(b"embedding", BOTH) for _ in range(100)]
    for call in range(100):
        unlucky.add(b"embedding", BOTH, "bad id" * (call == 4))
    assert swap(lucky, unlucky) == []
    assert [call for call, origin in enumerate(results) if lucky.spoiled(origin)] == [4]
    assert lucky.spoiled(reduce(merged, results)) == (1, "bad id")
    assert lucky.spoiled(reduce(merged, results[:4] + results[5:])) is None
    assert not unlucky.untold


def test_a_failure_that_both_ranks_had_does_not_hide_the_next():
    lucky, unlucky = pair()
    for rank in (lucky, unlucky):
        rank.add(b"embedding", BOTH)
    swap(lucky, unlucky)
    lucky.add(b"embedding", BOTH, "first")
    unlucky.add(b"embedding", BOTH, "first")
    result = lucky.add(b"embedding", BOTH)
    unlucky.add(b"embedding", BOTH, "second")
    retried = unlucky.add(b"embedding", BOTH)
    swap(lucky, unlucky)
    assert (lucky.spoiled(result), unlucky.spoiled(retried)) == ((1, "second"), None)


def test_agreed_skips_of_batches_with_two_calls_spoil_nothing_that_is_kept():
    lucky, unlucky = pair()
    kept = None
    for is_bad in (True, False, True, False):
        both = merged(lucky.add(b"embedding", BOTH), lucky.add(b"embedding", BOTH))
        for error in ["bad id"] if is_bad else ["", ""]:
            unlucky.add(b"embedding", BOTH, error)
        kept = kept if is_bad else merged(kept, both)
    swap(lucky, unlucky)
    assert lucky.spoiled(kept) is None


def test_too_many_calls_are_not_guessed_at():
    ranks = pair()
    for call in range(REMEMBERED + 1):
        for rank in ranks:
            rank.add(b"embedding", BOTH, "bad id" * (call == 9 and rank.rank))
    assert swap(*ranks) == ["bad id"]


def test_nor_is_a_call_that_is_logged_only_where_it_fails():
    lucky, unlucky = pair()
    unlucky.add(b"add", BOTH, "no memory")
    assert swap(lucky, unlucky) == ["no memory"]
    for rank in (lucky, unlucky):
        rank.add(b"add", BOTH, "no memory")
    assert swap(lucky, unlucky) == []
