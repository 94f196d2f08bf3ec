import pytest
from support.jails import Jails, reap


@pytest.fixture(scope="session")
def all_jails():
    with Jails() as started:
        yield started


@pytest.fixture(scope="module")
def jails(all_jails):
    yield all_jails
    reap(all_jails.started.values())


@pytest.fixture
def jailed(jails, mode):
    """The service for the test's `mode`, which `in_modes` gives it."""
    return jails[mode]
