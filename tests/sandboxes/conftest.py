import pytest
from support.jails import Jails


@pytest.fixture(scope="session")
def jails():
    with Jails() as started:
        yield started


@pytest.fixture
def jailed(jails, mode):
    """The service for the test's `mode`, which `in_modes` gives it."""
    return jails[mode]
