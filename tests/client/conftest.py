import asyncio
import os
import socket

import pytest
from support.services import RunningService
from warmgraph.client import AsyncClient, Client


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """Keep the developer's own service and token out of these tests."""
    for name in [name for name in os.environ if name.startswith("WARMGRAPH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))


@pytest.fixture
def wg(service):
    with Client(service.url, service.token) as client:
        yield client


@pytest.fixture
async def awg(service):
    async with AsyncClient(service.url, service.token) as client:
        yield client


@pytest.fixture
def ws(wg):
    with wg.workspace() as workspace:
        yield workspace


@pytest.fixture(params=["blocking", "asyncio"])
def through(request):
    """Calls a method of each client in turn: `through(service, "execute", code)`."""

    def call(service, method, *arguments, **keywords):
        async def awaited():
            async with AsyncClient(service.url, service.token) as client:
                return await getattr(client, method)(*arguments, **keywords)

        if request.param == "asyncio":
            return asyncio.run(awaited())
        with Client(service.url, service.token) as client:
            return getattr(client, method)(*arguments, **keywords)

    return call


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A service with a helper and a skill, which takes small requests and gives much output."""
    folder = tmp_path_factory.mktemp("operator")
    (folder / "helpers.py").write_text("def add(a, b):\n    return a + b\n")
    (folder / "skills/greet").mkdir(parents=True)
    (folder / "skills/greet/SKILL.md").write_text("---\nname: greet\ndescription: Hello.\n---\n")
    flags = "--helpers", folder / "helpers.py", "--skills", folder / "skills"
    with RunningService(*flags, max_request_bytes=100_000, max_output_bytes=64 << 20) as running:
        yield running


@pytest.fixture
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
