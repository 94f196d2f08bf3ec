"""Who is let in: tokens, and what is still checked without one."""

import re
import stat

import httpx
import pytest
from support.routes import routes_in
from support.services import RunningService
from warmgraph.service.rest.app import create_app

RUN = {"code": "print(1)"}


def anonymous(service):
    return httpx.Client(base_url=service.url, trust_env=False, timeout=60)


@pytest.fixture
def stranger(service):
    with anonymous(service) as http:
        yield http


@pytest.fixture(scope="module")
def open_service():
    with RunningService("--no-auth") as running:
        yield running


def test_generated_token_is_long_and_for_the_owner_alone(service):
    assert len(service.token) >= 32
    assert stat.S_IMODE((service.state_dir / "token").stat().st_mode) == 0o600
    assert stat.S_IMODE(service.state_dir.stat().st_mode) == 0o700
    assert service.token not in service.log()


@pytest.mark.parametrize("scheme", ["Bearer", "bearer"])
def test_bearer_token_opens(service, stranger, scheme):
    headers = {"Authorization": f"{scheme} {service.token}"}
    assert stranger.post("/execute", json=RUN, headers=headers).json()["stdout"] == "1\n"


@pytest.mark.parametrize("user", ["", "anyone"])
def test_token_is_the_basic_password(service, stranger, user):
    assert stranger.post("/execute", json=RUN, auth=(user, service.token)).json()["stdout"] == "1\n"
    assert stranger.post("/execute", json=RUN, auth=(service.token, user)).status_code == 401


@pytest.mark.parametrize(
    "header",
    ["", "Bearer", "Bearer no", "Bearer {}x", "Bearer é", "{}", "Token {}", "Basic {}", "Basic é"],
)
def test_anything_else_is_refused_with_the_fix(service, stranger, header):
    headers = {"Authorization": header.format(service.token).encode()}
    response = stranger.post("/execute", json=RUN, headers=headers)
    assert response.status_code == 401
    assert response.json()["code"] in ("missing_token", "wrong_token")
    assert "warmgraph token" in response.json()["fix"]
    assert [c.split()[0] for c in response.headers.get_list("www-authenticate")] == [
        "Bearer",
        "Basic",
    ]


def test_every_route_but_health_and_the_docs_needs_the_token(service, stranger):
    routes = set(routes_in(create_app(None, None)))
    documented = service.http.get("/openapi.json").json()["paths"]
    assert {re.sub(r":\w+", "", path) for _, path in routes} >= documented.keys() > {"/execute"}
    let_in = {
        path
        for method, path in routes
        for url in [re.sub(r"\{.*?\}", "base", path)]
        if stranger.request(method.replace("WS", "GET"), url).status_code != 401
    }
    files = {
        "/",
        "/console/{file}",
        "/docs",
        "/docs/static/",
        "/docs/oauth2-redirect",
        "/openapi.json",
    }
    assert let_in == {"/healthz", *files}


@pytest.mark.parametrize(
    "path",
    ["/docs/static/%2E%2E/%2E%2E/snapshots", "/healthz/%2E%2E/snapshots", "/docs/static/%00"],
)
def test_open_paths_lead_nowhere_else(stranger, path):
    assert stranger.get(path).status_code in (401, 404)


def test_api_docs_load_nothing_from_elsewhere(stranger):
    page = stranger.get("/docs").text
    assert "://" not in page
    assert '"validatorUrl": null' in page
    needed = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert "/openapi.json" in needed
    assert any(path.endswith(".js") for path in needed)
    assert {stranger.get(path).status_code for path in needed} == {200}


def test_a_page_cannot_use_a_remembered_password(service, stranger):
    origin = {"Origin": "https://page.invalid"}
    response = stranger.post("/execute", json=RUN, auth=("", service.token), headers=origin)
    assert (response.status_code, response.json()["code"]) == (403, "foreign_origin")
    assert service.http.post("/execute", json=RUN, headers=origin).status_code == 200


@pytest.mark.slow
def test_token_from_the_environment_is_not_written_down(new_service):
    service = new_service(token="chosen-by-the-operator")
    assert service.execute("print(1)").ok
    assert not (service.state_dir / "token").exists()
    with anonymous(service) as stranger:
        assert stranger.get("/snapshots").status_code == 401


@pytest.mark.parametrize("host", ["127.0.0.1:1", "localhost", "LOCALHOST:8000", "[::1]:1"])
def test_without_auth_a_local_caller_needs_no_token(open_service, host):
    assert open_service.token is None
    for headers in ({"Host": host}, {"Host": host, "Origin": f"http://{host}"}):
        assert open_service.http.post("/execute", json=RUN, headers=headers).json()["stdout"]


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("Host", "page.invalid"),
        ("Host", "localhost.page.invalid"),
        ("Host", "127.0.0.1.page.invalid"),
        ("Host", "["),
        ("Origin", "https://page.invalid"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
    ],
)
def test_without_auth_a_web_page_is_still_refused(open_service, header, value):
    headers = {header: value, "Authorization": "Bearer anything"}
    response = open_service.http.post("/execute", json=RUN, headers=headers)
    assert (response.status_code, response.json()["code"]) == (403, f"foreign_{header.lower()}")
