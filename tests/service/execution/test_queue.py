"""Whose turn it is, with no service around the queue."""

import asyncio
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.properties import seeded
from warmgraph.kg import Principal
from warmgraph.service.execution.queue import Queue
from warmgraph.service.schema.refusals import Refusal


class Caller:
    def __init__(self, queue, principal="a"):
        self.place = queue.join(principal)
        self.is_running = False
        self._task = asyncio.create_task(self._run())

    async def _run(self):
        with self.place:
            await self.place.turn()
            self.is_running = True
            try:
                await asyncio.Event().wait()
            finally:
                self.is_running = False

    async def leave(self):
        self._task.cancel()
        await settle()


async def settle():
    for _ in range(4):
        await asyncio.sleep(0)


async def arrive(queue, principals):
    callers = [Caller(queue, principal) for principal in principals]
    await settle()
    return callers


def running(callers):
    return [n for n, caller in enumerate(callers) if caller.is_running]


async def order_of_turns(callers):
    order = []
    while now := running(callers):
        order += now
        await callers[now[0]].leave()
    return order


async def test_one_principal_is_served_in_order_of_arrival():
    assert await order_of_turns(await arrive(Queue(1, 1, 10), "aaaa")) == [0, 1, 2, 3]


async def test_principals_take_turns_however_many_each_has_sent():
    callers = await arrive(Queue(1, 1, 10), "aaaaabbc")
    assert await order_of_turns(callers) == [0, 1, 5, 7, 2, 6, 3, 4]


async def test_giving_up_does_not_cost_a_principal_its_turn():
    callers = await arrive(Queue(1, 1, 10), "aaaabbb")
    await callers[4].leave()
    await callers[5].leave()
    assert await order_of_turns(callers) == [0, 1, 6, 2, 3]


async def test_a_principal_with_no_run_starts_at_once_and_then_has_the_next_turn():
    callers = await arrive(Queue(3, 9, 10, clock=count().__next__), "aaaaabb")
    assert running(callers) == [0, 1, 2, 5]
    await callers[0].leave()
    await callers[5].leave()
    assert running(callers) == [1, 2, 6]


async def test_a_teams_sleepers_leave_the_last_turns_to_those_with_no_run():
    queue = Queue(8, 8, 10, lambda name: Principal(name, frozenset()))
    callers = await arrive(queue, "a" * 9 + "bb")
    assert running(callers) == [*range(7), 9]


async def test_one_that_fills_the_waiting_room_leaves_another_its_share():
    queue = Queue(1, 1, 4)
    await arrive(queue, "aaaaabb")
    assert [queue.refusal(name) and queue.refusal(name).code for name in "abc"] == [
        *("queue_full", "queue_full", None)
    ]


async def test_a_sleeper_makes_room_up_to_the_limit_on_runs():
    callers = await arrive(Queue(1, 3, 10), "aaaa")
    for n, expected in enumerate([[0, 1], [0, 1, 2], [0, 1, 2]]):
        callers[n].place.sleeping(True)
        await settle()
        assert running(callers) == expected


async def test_a_sleeper_that_wakes_counts_again():
    callers = await arrive(Queue(1, 3, 10), "aaa")
    callers[0].place.sleeping(True)
    callers[0].place.sleeping(False)
    await settle()
    await callers[1].leave()
    assert running(callers) == [0]


async def awake_after_each_end(queue, callers, ends):
    seen = []
    for _ in range(ends):
        await callers[running(callers)[0]].leave()
        seen.append(queue.awake)
    return seen


async def test_more_are_let_in_while_runs_are_quick_and_fewer_once_they_are_not():
    now = 0
    queue = Queue(3, 64, 100, clock=lambda: now)
    callers = await arrive(queue, "a" * 60)
    assert queue.awake == 3
    assert await awake_after_each_end(queue, callers, 8) == [4, 5, 6, 7, 8, 9, 9, 9]
    now = 1
    assert await awake_after_each_end(queue, callers, 8) == [8, 7, 6, 5, 4, 3, 3, 3]


async def test_a_crowd_of_quick_runs_that_has_gone_does_not_let_the_next_crowd_in():
    queue = Queue(3, 64, 100, clock=lambda: 0)
    await order_of_turns(await arrive(queue, "a" * 20))
    assert running(await arrive(queue, "a" * 20)) == [0, 1, 2]


@pytest.mark.parametrize("most_waiting", [0, 2])
async def test_one_too_many_is_refused_until_someone_leaves(most_waiting):
    queue = Queue(2, 2, most_waiting)
    callers = await arrive(queue, "a" * (2 + most_waiting))
    with pytest.raises(Refusal) as caught:
        queue.join("a")
    assert (caught.value.status, caught.value.retry_after_s) == (429, 1)
    await callers[-1].leave()
    with queue.join("a"):
        assert queue.running + queue.waiting == 2 + most_waiting


async def test_turn_given_just_as_its_caller_leaves_is_passed_on():
    queue = Queue(1, 1, 10)
    callers = await arrive(queue, "aaa")
    await asyncio.gather(callers[0].leave(), callers[1].leave())
    assert (running(callers), queue.running, queue.waiting) == ([2], 1, 0)


ACTS = st.sampled_from(["a", "b", "c", "leave", "sleep", "wake"])


@seeded
@given(st.lists(st.tuples(ACTS, st.integers(0, 20)), max_size=50))
def test_no_history_loses_a_place_or_leaves_room_unused(history):
    async def play():
        queue, callers = Queue(2, 4, 100), []
        for act, n in history:
            if len(act) == 1:
                callers += await arrive(queue, act)
            elif callers and act == "leave":
                await callers.pop(n % len(callers)).leave()
            elif callers:
                callers[n % len(callers)].place.sleeping(act == "sleep")
                await settle()
            assert len(running(callers)) == queue.running <= 4
            assert queue.waiting == len(callers) - queue.running
            assert not queue.waiting or queue.awake >= 2 or queue.running == 4
        await asyncio.gather(*(caller.leave() for caller in callers))
        assert (queue.awake, queue.running, queue.waiting) == (0, 0, 0)

    asyncio.run(play())
