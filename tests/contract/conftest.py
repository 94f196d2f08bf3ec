import os
from contextlib import ExitStack, contextmanager

import pytest
from support.forkd import StandIn
from support.rungs import QUICK_RUNGS, REAL_FORKD, ontology_text, require
from support.services import RunningService

OUTPUT_BYTES = 50_000
# The tests use no KVM, and forkd's stand-in has no virtual machines.
_NOT_HERE = {"qemu": {"HardwareIsolation"}}
if not REAL_FORKD:
    _NOT_HERE["firecracker"] = {"HardwareIsolation", "SeparateKernel"}


class Rung:
    """A client whose every run is pinned to one rung."""

    output_bytes = OUTPUT_BYTES

    def __init__(self, service, name):
        self.service, self.name = service, name
        self.place = {"policy": "anywhere", "rung": name}
        self.not_here = _NOT_HERE.get(name, set())

    def execute(self, code, **fields):
        result = self.service.execute(code, **self.place | fields)
        assert result.rung == self.name
        return result

    def output(self, code, **fields):
        result = self.execute(code, **fields)
        assert result.ok, result
        return result.stdout

    def stream(self, code, **fields):
        return self.service.client.stream(code, **self.place | fields)


@contextmanager
def serving(**variables):
    """A service with a policy that allows every rung."""
    env = {"SERVICE_SECRET": "1", **variables}
    with RunningService("--allow-unconfined", max_output_bytes=OUTPUT_BYTES, env=env) as service:
        service.client.apply_ontology(f'{ontology_text()}:anywhere a :Policy ; :name "anywhere" .')
        yield service


@pytest.fixture(scope="module")
def quick_rungs():
    with serving() as service:
        yield service


@pytest.fixture(scope="module")
def every_rung():
    real = {name: os.environ.get(name, "") for name in ("DOCKER_HOST", "WARMGRAPH_QEMU")}
    with ExitStack() as stack:
        forkd = REAL_FORKD or stack.enter_context(StandIn()).env
        yield stack.enter_context(serving(**real, **forkd))


@pytest.fixture
def rung(request):
    name = request.param
    service = request.getfixturevalue("quick_rungs" if name in QUICK_RUNGS else "every_rung")
    require(service, name)
    return Rung(service, name)
