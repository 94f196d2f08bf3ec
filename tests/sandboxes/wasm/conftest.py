import asyncio
from importlib.util import find_spec

import pytest
from support.needs import lacking
from support.wasm import (
    BASE,
    opened,
)
from warmgraph.sandboxes.protocol import (
    MIB,
    Job,
)
from warmgraph.sandboxes.wasm import cache, recipe
from warmgraph.service.state import cache_directory


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The file of the root component."""
    if not (find_spec("wasmtime") and find_spec("componentize_py")):
        lacking("the wasm extra is not installed")

    async def build():
        async with opened(scratch, cache_directory()) as rung:
            await rung.prepare(Job(b"", BASE))

    scratch = tmp_path_factory.mktemp("wasm") / "scratch"
    asyncio.run(build())
    return cache.find(cache.directory(cache_directory(), scratch), recipe.root().key)


@pytest.fixture
async def rung(root, tmp_path):
    async with opened(tmp_path / "scratch", root.parents[1], disk_bytes=8 * MIB) as rung:
        yield rung


@pytest.fixture
def own_cache(root, tmp_path):
    """An empty one."""
    return cache.directory(tmp_path / "cache", tmp_path)
