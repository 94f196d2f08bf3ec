import pytest
from support.agents import NAMESPACES, Hosts


@pytest.fixture(scope="session")
def hosts():
    with Hosts() as started:
        yield started


@pytest.fixture
def mode():
    """Unless `in_modes` gives a test others."""
    return NAMESPACES


@pytest.fixture
def host(hosts, mode):
    """A shared service with helpers and local wheels."""
    yield hosts[mode]
    hosts[mode].close_workspaces()
