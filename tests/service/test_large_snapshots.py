"""What a run pays for the data that its snapshot holds."""

import mmap

import pytest
from warmgraph.sandboxes.guest import huge_pages

MIB = 1 << 20
SETUP = "table = {'set': set()}\nblock = bytearray(b'x') * (80 << 20)"


@pytest.fixture(scope="module")
def large(service):
    made = service.client.create_snapshot("large", setup=SETUP)
    yield made["id"]
    service.client.delete_snapshot(made["id"])


@pytest.mark.parametrize(("watched", "is_freed"), [("table['set']", False), ("own", True)])
def test_a_run_ends_by_freeing_its_own_data_and_not_its_snapshots(
    service, large, watched, is_freed
):
    code = f"import sys, weakref\nown = set()\nsys.watch = weakref.ref({watched}, print)"
    result = service.execute(code, snapshot=large)
    assert (result.status, "dead" in result.stdout) == ("ok", is_freed)


def test_a_runs_own_objects_are_finalised_even_inside_its_snapshots(service, large):
    code = "class Noisy:\n    def __del__(self): print('gone')\ntable[0], own = Noisy(), Noisy()"
    assert service.execute(code, snapshot=large).stdout == "gone\ngone\n"


def test_a_write_to_each_huge_page_copies_a_small_one_and_no_other_run_sees_it(service, large):
    code = "print(block.count(b'x') == len(block))\nblock[:: 1 << 20] = b'y' * 80"
    results = [service.execute(code, snapshot=large, memory_mb=32) for _ in range(2)]
    assert [(each.status, each.stdout) for each in results] == [("ok", "True\n")] * 2


def test_only_memory_that_is_in_use_is_gathered_into_huge_pages():
    before = len(huge_pages._full_blocks())
    with mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for at in range(0, len(memory), 2 * mmap.PAGESIZE):
            memory[at] = 1
        assert len(huge_pages._full_blocks()) < before + 8
        for at in range(0, len(memory), mmap.PAGESIZE):
            memory[at] = 1
        assert len(huge_pages._full_blocks()) > before + 24
