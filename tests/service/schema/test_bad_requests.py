"""A request that cannot be served gets its cause and the fix, and never a 500."""

import json
import socket
from urllib.parse import urlsplit

import pytest

ROUTES = pytest.mark.parametrize("route", ["/execute", "/plan"])


def refusal(response):
    assert response.headers["content-type"] == "application/problem+json", response.text[:500]
    problem = response.json()
    assert problem["status"] == response.status_code
    assert problem["detail"] and problem["fix"]
    assert len(response.content) < 5000
    return problem


def post(service, route, **fields):
    return service.http.post(route, content=json.dumps({"code": "pass"} | fields))


@ROUTES
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"print(1)",
        b'{"code": "x"',
        b'{"code": "x",}',
        b"{'code': 'x'}",
        b'{"code": "\xff"}',
        b'{"code": "x", "timeout_s": NaN}',
        '{"code": "x"}'.encode("utf-16"),
        pytest.param(b"[" * 200_000, id="deep"),
        pytest.param(b'{"code": "x", "memory_mb": %s}' % (b"9" * 5000), id="long number"),
    ],
)
def test_malformed_json(service, route, body):
    problem = refusal(service.http.post(route, content=body))
    assert (problem["status"], problem["code"]) == (400, "malformed_json")


@pytest.mark.parametrize("body", ["[]", "null", '"print(1)"'])
def test_body_that_is_no_object(service, body):
    assert "not a JSON object" in refusal(service.http.post("/execute", content=body))["detail"]


def test_missing_code_is_named(service):
    assert refusal(service.http.post("/execute", json={}))["detail"].startswith("code:")


def test_body_may_have_a_byte_order_mark_and_any_content_type(service):
    body = '{"code": "print(\'é\')"}'.encode("utf-8-sig")
    response = service.http.post("/execute", content=body, headers={"Content-Type": "text/plain"})
    assert response.json()["stdout"] == "é\n"


@ROUTES
@pytest.mark.parametrize(
    ("fields", "status", "code", "cause", "fix"),
    [
        ({"timeout": 5}, 422, "unknown_field", '"timeout"', 'mean "timeout_s"'),
        ({"\ud800": 5}, 422, "unknown_field", "\ud800", "stdin"),
        ({"policy": "strikt"}, 422, "unknown_policy", "strikt", 'mean "strict"'),
        ({"rung": "fork_server"}, 422, "unknown_rung", "fork_server", 'mean "forkserver"'),
        ({"snapshot": "panda"}, 404, "unknown_snapshot", "panda", 'mean "pandas"'),
        ({"requires": ["confined"]}, 422, "unknown_capability", "confined", 'mean "Confined"'),
        ({"policy": "strict"}, 422, "no_rung", "HardwareIsolation", "FORKD_URL"),
        ({"requires": ["SeparateKernel"]}, 422, "no_rung", "SeparateKernel", "apt install"),
        ({"rung": "local"}, 422, "no_rung", "Confined", "--allow-unconfined"),
        ({"callbacks": ["not a name"]}, 422, "invalid_request", "not a name", "Correct"),
        ({"code": "#" * (2**20 + 1)}, 413, "code_too_large", "1048576", "files"),
        ({"code": "é" * (2**19 + 1)}, 413, "code_too_large", "1048578", "files"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_refusal_names_the_cause_and_the_fix(service, route, fields, status, code, cause, fix):
    problem = refusal(post(service, route, **fields))
    assert (problem["status"], problem["code"]) == (status, code)
    assert cause in problem["detail"]
    assert fix in problem["fix"]


EMPTY = {"text": ""}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("code", 5),
        ("timeout_s", 0),
        ("timeout_s", 601),
        ("timeout_s", "5"),
        ("timeout_s", True),
        ("cpu_limit_s", 10**400),
        ("memory_mb", -1),
        ("stdin_base64", "not base64!"),
        ("env", {"A=B": "c"}),
        ("env", {"A": "\0"}),
        ("env", {"\ud800": ""}),
        ("env", {"A": "x" * 2**17}),
        ("env", {f"V{n}": n for n in range(1001)}),
        ("files", {"../out": EMPTY}),
        ("files", {"/absolute": EMPTY}),
        ("files", {"a/../../out": EMPTY}),
        ("files", {"": EMPTY}),
        ("files", {"x" * 256: EMPTY}),
        ("files", {"./main.py": EMPTY}),
        ("files", {"main.py/x": EMPTY}),
        ("files", {"a": EMPTY, "./a": EMPTY}),
        ("files", {"a": EMPTY, "a.txt": EMPTY, "a/b/c": EMPTY}),
        ("files", {"a": {}}),
        ("files", {"a": {"text": "", "base64": ""}}),
        ("files", {"a": {"base64": "é"}}),
        ("files", {"a": "text"}),
        ("fetch", ["../*"]),
        ("imports", ["os; print(1)"]),
        ("packages", ["--no-deps"]),
        ("policy", "\ud800"),
        ("snapshot", "\ud800"),
        ("labels", {"a": 1}),
        ("labels", {"a": "\ud800"}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_value_is_refused_by_its_field(service, field, value):
    problem = refusal(post(service, "/execute", **{field: value}))
    assert (problem["status"], problem["code"]) == (422, "invalid_request")
    assert problem["detail"].startswith(field)


@pytest.mark.parametrize(
    "fields",
    [
        {"memory_mb": 10**30},
        {"cpu_limit_s": 1e308},
        {"timeout_s": 600},
        {"inputs": {"": 1, "not a name": 2, "\ud800": "\ud800", "big": 10**400}},
        {"stdin": "\ud800\0"},
        {"files": {"a": EMPTY, "a.txt": EMPTY, "ab/c": EMPTY, "é/\n": EMPTY}},
        {"fetch": ["**/**/[", "*"]},
        {"imports": ["no_such_module"]},
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_odd_but_valid_values_run(service, fields):
    response = post(service, "/execute", code="print(1)", **fields)
    assert response.status_code == 200, response.text
    assert (response.json()["status"], response.json()["stdout"]) == ("ok", "1\n")


@pytest.mark.parametrize("depth", [50, 500, 900, 950, 970, 990, 1400, 9000])
def test_nested_input_is_delivered_or_refused(service, depth):
    body = '{"code": "print(len(x))", "inputs": {"x": ' + "[" * depth + "]" * depth + "}}"
    response = service.http.post("/execute", content=body)
    if response.is_success:
        assert response.json()["stdout"] == "1\n", response.text
    else:
        assert depth > 50
        assert "nested too deeply" in refusal(response)["detail"]


def test_unknown_route_and_method(service):
    assert refusal(service.http.get("/run"))["code"] == "no_such_route"
    response = service.http.get("/execute")
    assert refusal(response)["code"] == "method_not_allowed"
    assert response.headers["allow"] == "POST"


def test_request_cut_short_harms_no_one(service):
    head = f"POST /execute HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(service.url).port)) as connection:
        connection.sendall(f'{head}Content-Length: 100\r\n\r\n{{"code'.encode())
    assert service.execute("print(1)").stdout == "1\n"
    assert "Traceback" not in service.log()


@pytest.mark.slow
def test_limits_on_size_are_settings(new_service):
    service = new_service(
        max_code_bytes=100,
        max_request_bytes=4 << 20,
        max_disk_bytes=1 << 20,
        max_output_bytes=10,
        max_fetch_bytes=10,
    )
    assert refusal(post(service, "/execute", code="#" * 101))["code"] == "code_too_large"
    files = {"data": {"text": "x" * (2 << 20)}}
    assert refusal(post(service, "/execute", files=files))["code"] == "files_too_large"
    assert refusal(post(service, "/execute", stdin="x" * (5 << 20)))["code"] == "request_too_large"
    chunked = service.http.post("/execute", content=iter([b" " * (1 << 20)] * 5))
    assert refusal(chunked)["code"] == "request_too_large"

    result = service.execute("print(open('f', 'w').write('x' * 50) * 'y')", fetch=["f"])
    assert (result.stdout, result.truncated, result.files) == ("y" * 10, True, {})
    assert list(result.raw["files_omitted"]) == ["f"]
