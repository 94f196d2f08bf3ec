import os
import socket

import pytest
from warmgraph.client import Client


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
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
