import os

import pytest
from support.rungs import ontology_text, require
from support.services import RunningService

OUTPUT_BYTES = 50_000


class Rung:
    """A client whose every run is pinned to one rung."""

    output_bytes = OUTPUT_BYTES

    def __init__(self, service, name):
        self.service, self.name = service, name
        self.place = {"policy": "anywhere", "rung": name}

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
    env = {"SERVICE_SECRET": "1", "DOCKER_HOST": os.environ.get("DOCKER_HOST", "")}
    settings = {"max_output_bytes": OUTPUT_BYTES, "env": env}
    with RunningService("--allow-unconfined", **settings) as service:
        service.client.apply_ontology(f'{ontology_text()}:anywhere a :Policy ; :name "anywhere" .')
        yield service


@pytest.fixture
def rung(request, every_rung):
    require(every_rung, request.param)
    return Rung(every_rung, request.param)
