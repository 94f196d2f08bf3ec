import pytest
from support.agents import Host
from support.attempts import Targets


@pytest.fixture
def host(jailed, mode):
    yield (made := Host(jailed.service, mode))
    made.close_workspaces()


@pytest.fixture
def targets(jails, mode):
    with Targets(jails, mode) as made:
        yield made
