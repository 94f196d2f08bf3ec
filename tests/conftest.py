import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.scheduling import longest_first
from support.services import RunningService


def pytest_configure():
    """Keep the developer's own service, token and cache out of the tests."""
    if "PYTEST_XDIST_WORKER" in os.environ:  # a worker inherits all this
        return
    for name in ("WARMGRAPH_URL", "WARMGRAPH_TOKEN", "WARMGRAPH_STATE_DIR"):
        os.environ.pop(name, None)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("PIP_CACHE_DIR", str(cache / "pip"))
    # It outlasts the session, since the wasm component and the QEMU guests take minutes to build.
    os.environ["XDG_CACHE_HOME"] = str(cache / "warmgraph-tests")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Halve the time that each worker takes to import the tests."""
    gc.disable()  # what the imports make lives as long as the session
    # Under PYTHONDONTWRITEBYTECODE, every assertion would be rewritten in every session.
    chosen, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = chosen
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = longest_first(items)


@pytest.fixture(autouse=True)
def no_service_logs_a_traceback():
    """Fail the test during which a shared service logged one, and not the last to use it."""
    yield
    logged = "".join(service.new_tracebacks() for service in [*RunningService.entered])
    assert not logged, logged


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


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    """Servers on loopback that a service can be told to let its guests reach."""
    # Only now, since the test of the oldest dependencies runs without the library for certificates.
    from support.online import Internet

    with ExitStack() as stack:
        yield Internet(stack, tmp_path_factory.mktemp("internet"))
