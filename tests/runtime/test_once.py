"""One task makes a thing, and the others wait for it."""

import contextlib

import pytest
import trio
from trio.testing import MockClock

from mdsfs.runtime.once import Once


@pytest.mark.parametrize("first", ["succeeds", "fails", "is cancelled"])
def test_waiting_tasks_make_it_again_only_if_the_first_did_not(first):
    once, made, began, results = Once(), {}, [], []

    async def need(key, delay):
        async def make():
            began.append((key, trio.current_time()))
            await trio.sleep(10)
            if first == "fails" and not delay:
                raise ValueError
            return made.setdefault(key, key.upper())

        await trio.sleep(delay)
        patience = 5 if first == "is cancelled" and not delay else 100
        with trio.move_on_after(patience), contextlib.suppress(ValueError):
            results.append(await once.get(key, lambda: made.get(key), make))

    async def main():
        async with trio.open_nursery() as nursery:
            for key, delay in ("a", 0), ("a", 1), ("a", 2), ("b", 3):
                nursery.start_soon(need, key, delay)

    trio.run(main, clock=MockClock(autojump_threshold=0))
    again = {"succeeds": [], "fails": [("a", 10)], "is cancelled": [("a", 5)]}[first]
    assert began == [("a", 0), ("b", 3), *again]
    assert sorted(results) == ["A"] * (3 - len(again)) + ["B"]
