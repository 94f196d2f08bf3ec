import pytest
from e2b_code_interpreter import Sandbox
from support.e2b_sdk import point_sdk_at
from support.needs import lacking
from support.services import RunningService
from support.wheels import only_from
from warmgraph.kg import shipped_text

ONTOLOGY = f"""{shipped_text()}
:red a :Principal ; :name "red" ; :may :Execute ; :maxTimeoutS 20 .
:blue a :Principal ; :name "blue" ; :may :Execute .
:reader a :Principal ; :name "reader" ; :may :Query .
:stock a :Destination ; :name "stock" ; :origin "http://stock.internal" ; :connectTo "127.0.0.1:9" .
:online a :Policy ; :name "online" ; :requires :Confined, :NativeRuntime ; :mayReach :stock .
:connected a :WarmSnapshot ; :name "connected" ; :derivedFrom :base ; :policy :online .
:rates a :WarmSnapshot ; :name "rates" ; :derivedFrom :base ; :setup "RATE = 19" .
"""


@pytest.fixture(scope="session")
def e2b_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e2b")
    (folder / "ontology.ttl").write_text(ONTOLOGY)
    with RunningService("--ontology", folder / "ontology.ttl", env=only_from(folder)) as running:
        plan = {"code": "", "requires": ["PrivatePaths"]}
        if running.http.post("/plan", json=plan).is_error:
            lacking("E2B's API needs a jail with namespaces")
        yield running


@pytest.fixture(autouse=True)
def service(e2b_service, monkeypatch):
    point_sdk_at(e2b_service, monkeypatch)
    yield e2b_service
    for each in e2b_service.http.get("/workspaces").json():
        e2b_service.http.delete(f"/workspaces/{each['id']}")


@pytest.fixture
def sandbox():
    return Sandbox.create("base")
