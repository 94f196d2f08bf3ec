"""Estimating how much of a shared mapping is filled, when no page table shows it."""

import ctypes
import mmap
import os

import pytest
from warmgraph.sandboxes.guest.system import shared_mappings
from warmgraph.sandboxes.guest.system.shared_mappings import FillEstimator, mappings_of

MIB = 1 << 20
LENGTH, LIMIT = 128 * MIB, 32 * MIB
ERROR = 2 * MIB  # what two probes stand for, at that limit
pytestmark = pytest.mark.skipif(mmap.PAGESIZE > 16 << 10, reason="a probe needs small pages")


@pytest.fixture
def memory():
    with mmap.mmap(-1, LENGTH) as made:
        yield made


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def fill_and_drop(memory, size):
    memory[:size] = bytes(size)
    memory.madvise(mmap.MADV_DONTNEED)


def bytes_in_memory(memory):
    """The exact figure, which only a process that has the mapping can ask for."""
    pages = ctypes.create_string_buffer(LENGTH // mmap.PAGESIZE)
    start, length = ctypes.c_void_p(address_of(memory)), ctypes.c_size_t(LENGTH)
    assert ctypes.CDLL(None).mincore(start, length, pages) == 0
    return sum(state & 1 for state in pages.raw) * mmap.PAGESIZE


def estimate(estimator, memory, limit=LIMIT, **changes):
    (own,) = (each for each in mappings_of(os.getpid()) if each.start == address_of(memory))
    return estimator.filled_bytes({own.inode: LENGTH}, [own._replace(**changes)], limit, limit)


@pytest.mark.parametrize("size", [0, 20 * MIB])
def test_dropped_pages_are_found_and_those_that_probes_add_are_known(memory, size):
    fill_and_drop(memory, size)
    estimator = FillEstimator()
    assert estimate(estimator, memory) == pytest.approx(size, abs=ERROR)
    assert bytes_in_memory(memory) - size == pytest.approx(estimator.added_bytes(), abs=16 << 10)


def test_probes_stop_once_they_have_added_a_quarter_of_the_limit(memory):
    estimator, limit = FillEstimator(), 16 * MIB
    estimates = [estimate(estimator, memory, limit) for _ in range(100)]
    assert estimates[0] < ERROR and estimates[-1] is None
    assert bytes_in_memory(memory) <= limit / 4 + MIB / 4


def test_what_cannot_be_probed_counts_as_filled(memory):
    assert estimate(FillEstimator(), memory, pid=0) == LENGTH


def test_pages_that_are_dropped_during_each_probe_are_not_taken_for_empty(memory, monkeypatch):
    read = shared_mappings._read

    def read_and_drop(*place):
        data = read(*place)
        memory.madvise(mmap.MADV_DONTNEED)  # as the run may, on another core
        return data

    fill_and_drop(memory, 64 * MIB)
    monkeypatch.setattr(shared_mappings, "_read", read_and_drop)
    assert estimate(FillEstimator(), memory) >= 64 * MIB
