import os
from contextlib import ExitStack

import pytest
from support.forkd import StandIn
from support.rungs import REAL_FORKD, ontology_text, require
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


@pytest.fixture(scope="session")
def every_rung():
    real = {name: os.environ.get(name, "") for name in ("DOCKER_HOST", "WARMGRAPH_QEMU")}
    with ExitStack() as stack:
        env = {"SERVICE_SECRET": "1", **real, **(REAL_FORKD or stack.enter_context(StandIn()).env)}
        service = RunningService("--allow-unconfined", max_output_bytes=OUTPUT_BYTES, env=env)
        stack.enter_context(service)
        service.client.apply_ontology(f'{ontology_text()}:anywhere a :Policy ; :name "anywhere" .')
        yield service


@pytest.fixture
def rung(request, every_rung):
    require(every_rung, request.param)
    return Rung(every_rung, request.param)
