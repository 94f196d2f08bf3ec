import asyncio
from dataclasses import dataclass

import pytest
from warmgraph.sandboxes.registry import IDLE_LIFE_S, MAX_AGE_S, Draining, WarmParentRegistry


@dataclass(eq=False)
class Value:
    memory_bytes: int
    closed: str | None = None
    age_s: float = 0

    def close(self, reason):
        assert self.closed is None
        self.closed = reason


class Pool:
    """A registry, with a clock and warm-ups that the test controls."""

    def __init__(self, capacity=3, memory_bytes=100, **options):
        self.now = 0.0
        self.built = []
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.registry = WarmParentRegistry(
            capacity, memory_bytes, clock=lambda: self.now, **options
        )

    async def borrow(self, key, size=1, hold_s=0):
        async def build():
            await self.may_finish.wait()
            self.built.append(Value(size))
            return self.built[-1]

        return await self.registry.borrow("kind", key, build, hold_s)

    async def use(self, key, **options):
        with await self.borrow(key, **options) as value:
            return value

    def reap_at(self, now):
        self.now = now
        self.registry.reap()

    def keys(self):
        return [entry.key for entry in self.registry.entries()]


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_one_warm_up_serves_all_who_wait_even_if_one_gives_up():
    pool = Pool()
    pool.may_finish.clear()
    first, *others = (asyncio.create_task(pool.use("a")) for _ in range(20))
    await settle()
    first.cancel()
    pool.may_finish.set()
    assert set(await asyncio.gather(*others)) == set(pool.built)
    assert len(pool.built) == 1
    assert not (await pool.borrow("a")).waited


async def test_a_failed_warm_up_is_not_remembered():
    async def fail():
        raise OSError("no")

    pool = Pool()
    with pytest.raises(OSError, match="no"):
        await pool.registry.borrow("kind", "a", fail)
    assert await pool.use("a") is pool.built[0]


async def test_the_least_recently_used_goes_when_full():
    pool = Pool()
    for key in "abcad":
        await pool.use(key)
    assert pool.keys() == ["c", "a", "d"]
    assert pool.built[1].closed == "the registry was full"


async def test_memory_fills_it_too():
    pool = Pool()
    for key, size in (("a", 40), ("b", 40), ("c", 90)):
        await pool.use(key, size=size)
    assert pool.keys() == ["c"]


async def test_one_in_use_is_not_evicted():
    pool = Pool(capacity=1)
    with await pool.borrow("a") as held:
        await pool.use("b")
        assert held.closed is None
    await pool.use("c")
    assert pool.keys() == ["c"]


async def test_two_warm_ups_that_end_together_both_lend_open_values():
    pool = Pool(capacity=1)
    pool.may_finish.clear()
    waiting = [asyncio.create_task(pool.borrow(key)) for key in "ab"]
    await settle()
    pool.may_finish.set()
    leases = await asyncio.gather(*waiting)
    assert [(lease.entry.value.closed, lease.entry.users) for lease in leases] == [(None, 1)] * 2


@pytest.mark.parametrize("ticks", range(4))
async def test_one_who_gives_up_as_the_warm_up_ends_holds_nothing(ticks):
    pool = Pool()
    pool.may_finish.clear()
    waiting = asyncio.create_task(pool.use("a"))
    await settle()
    pool.may_finish.set()
    for _ in range(ticks):
        await asyncio.sleep(0)
    waiting.cancel()
    await settle()
    assert [entry.users for entry in pool.registry.entries()] == [0]


async def test_only_an_idle_one_ends_after_its_idle_life():
    pool = Pool()
    idle = await pool.use("idle")
    await pool.borrow("busy")
    await pool.use("kept")
    pool.registry.keep_warm(pool.registry.entries()[-1])
    pool.reap_at(IDLE_LIFE_S - 1)
    assert idle.closed is None
    pool.reap_at(IDLE_LIFE_S)
    assert (idle.closed, pool.keys()) == ("it was idle", ["busy", "kept"])


async def test_the_maximum_age_ends_a_busy_one_and_cannot_be_raised():
    pool = Pool(max_age_s=10 * MAX_AGE_S)
    with await pool.borrow("a") as held:
        pool.reap_at(MAX_AGE_S)
        assert held.closed == "it reached the maximum age"
    assert pool.keys() == []


async def test_an_old_one_is_replaced_with_no_one_waiting():
    pool = Pool()
    old = await pool.use("a")
    pool.now = 0.8 * MAX_AGE_S
    lease = await pool.borrow("a")
    with lease as held:
        await settle()
        assert (held, lease.waited, old.closed) == (old, False, None)
        assert await pool.use("a") is pool.built[1]
    assert old.closed == "it was replaced before the maximum age"


async def test_reaping_replaces_one_that_has_been_in_use():
    pool = Pool()
    old = await pool.use("a")
    pool.now = 0.7 * MAX_AGE_S
    await pool.use("a")
    pool.reap_at(0.8 * MAX_AGE_S)
    await settle()
    assert old.closed
    assert not (await pool.borrow("a")).waited


async def test_no_run_starts_on_one_that_its_timeout_would_outlive():
    pool = Pool(max_age_s=100)
    old = await pool.use("a")
    pool.now = 50
    assert await pool.use("a", hold_s=49) is old
    assert await pool.use("a", hold_s=51) is not old


async def test_draining_closes_all_and_builds_no_more():
    pool = Pool()
    await pool.use("idle")
    await pool.borrow("busy")
    pool.may_finish.clear()
    waiting = asyncio.create_task(pool.use("warming"))
    await settle()
    await pool.registry.drain()
    assert [value.closed for value in pool.built] == ["the service is stopping"] * 2
    with pytest.raises((asyncio.CancelledError, Draining)):
        await waiting
    with pytest.raises(Draining):
        await pool.use("new")
