from contextlib import ExitStack

import pytest
from support.services import RunningService


@pytest.fixture(scope="session")
def service():
    """One with the default settings, shared by tests that leave its ontology alone."""
    with RunningService() as running:
        yield running


@pytest.fixture
def new_service():
    """Starts a service for this test alone. It takes the arguments of `RunningService`."""
    with ExitStack() as stack:
        yield lambda *flags, **settings: stack.enter_context(RunningService(*flags, **settings))
