"""The bound on the cache of roots and templates."""

import os
import time

import pytest
from warmgraph.sandboxes.qemu.store import TemplateStore


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "qemu"


async def store_with_root(cache, key):
    async def build(to):
        to.write_bytes(bytes(10_000))

    store = TemplateStore(cache, cache.parent)
    image, _ = await store.root(key, build)
    image.close()
    return store


async def test_a_new_root_replaces_those_of_the_same_source(cache):
    for key in ("a-1", "b-1", "a-2"):
        await store_with_root(cache, key)
    assert sorted(os.listdir(cache)) == ["root-a-2", "root-b-1"]


@pytest.mark.parametrize(
    ("most_bytes", "kept"),
    [(35_000, ["root-b-1", "root-c-1"]), (25_000, ["root-c-1"]), (1, [])],
)
async def test_roots_count_and_the_least_recently_used_go_but_never_our_own(
    cache, most_bytes, kept
):
    stores = []
    for age_s, key in ((30, "a-1"), (20, "b-1"), (10, "c-1")):
        stores.append(await store_with_root(cache, key))
        os.utime(cache / f"root-{key}", (time.time() - age_s,) * 2)
    stores[0].sweep(most_bytes)
    assert sorted(os.listdir(cache)) == ["root-a-1", *kept]
