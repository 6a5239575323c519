"""The retry policy, on trio's virtual clock."""

from itertools import pairwise

import pytest
import trio
import trio.testing

from mdsfs.errors import ChangedError, DamagedError, DeniedError, MissingError, TryAgainError
from mdsfs.shards.retry import FetchDeadline, retry
from mdsfs.watch.counters import Counters


def play(attempt, timeout=120):
    """The outcome, when it came, and when each attempt began."""
    starts = []

    async def main():
        deadline = FetchDeadline(timeout)

        async def once():
            starts.append(trio.current_time())
            return await attempt(deadline)

        try:
            return await retry(once, deadline, Counters()), trio.current_time()
        except Exception as error:
            return error, trio.current_time()

    return *trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)), starts


def failing(error):
    async def attempt(deadline):
        raise error

    return attempt


def test_pauses_grow_to_a_ceiling_until_the_deadline():
    error, ended, starts = play(failing(TryAgainError("HTTP 503")))
    assert isinstance(error, TryAgainError)
    assert "HTTP 503" in str(error)
    assert ended == 120
    pauses = [later - earlier for earlier, later in pairwise(starts)]
    assert pauses[0] <= 0.1
    assert pauses[:6] == sorted(pauses[:6])
    assert all(2.5 <= pause <= 5 for pause in pauses[6:])


def test_no_two_nodes_retry_in_step():
    runs = [play(failing(TryAgainError("")))[2][1:] for _ in range(5)]
    moments = [moment for starts in runs for moment in starts]
    assert len(set(moments)) == len(moments)


@pytest.mark.parametrize("kind", [MissingError, DeniedError, ChangedError])
def test_a_final_answer_passes_at_once(kind):
    error, ended, starts = play(failing(kind()))
    assert (type(error), ended, starts) == (kind, 0, [0])


def test_damage_gets_three_tries():
    error, _, starts = play(failing(DamagedError()))
    assert (type(error), len(starts)) == (DamagedError, 3)


def test_a_download_that_creeps_on_is_never_given_up():
    async def creep(deadline):
        for position in range(1, 100):
            await trio.sleep(119)
            deadline.reached(position)
        return "done"

    assert play(creep)[:2] == ("done", 99 * 119)


def test_the_deadline_runs_from_the_furthest_point():
    async def cut_halfway(deadline):
        for position in range(1, 6):
            await trio.sleep(10)
            deadline.reached(position)
        raise TryAgainError("cut")

    error, ended, _ = play(cut_halfway)
    assert (type(error), ended) == (TryAgainError, 50 + 120)


def test_an_attempt_that_hangs_ends_at_the_deadline():
    error, ended, _ = play(lambda deadline: trio.sleep_forever())
    assert (type(error), ended) == (TryAgainError, 120)


def test_a_wait_that_the_store_asks_for_is_no_lack_of_progress():
    waits = [TryAgainError("HTTP 429", retry_after=300)] * 2

    async def attempt(deadline):
        if waits:
            raise waits.pop()
        return "done"

    outcome, _, starts = play(attempt)
    assert outcome == "done"
    assert all(300 <= later - earlier < 301 for earlier, later in pairwise(starts))


def test_a_store_that_always_asks_to_wait_is_given_up():
    error, ended, _ = play(failing(TryAgainError("HTTP 429", retry_after=300)))
    assert (type(error), ended) == (TryAgainError, pytest.approx(900 + 120))
