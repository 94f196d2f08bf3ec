import pytest
from support.agents import NAMESPACES, Hosts
from support.in_process import scripted_service
from support.jails import reap


@pytest.fixture(scope="session")
def all_hosts():
    with Hosts() as started:
        yield started


@pytest.fixture(scope="module")
def hosts(all_hosts):
    yield all_hosts
    reap(all_hosts.started.values())


@pytest.fixture
def mode():
    """Unless `in_modes` gives a test others."""
    return NAMESPACES


@pytest.fixture
def host(hosts, mode):
    """A shared service with helpers and local wheels."""
    yield hosts[mode]
    hosts[mode].close_workspaces()


@pytest.fixture
async def scripted(tmp_path):
    """A service in this process, with two scripted rungs."""
    async with scripted_service(tmp_path) as running:
        yield running
