"""schemathesis sends what the OpenAPI document allows, and what it does not. None is a 500."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.services import clean_environment

pytestmark = pytest.mark.slow

HOOKS = """
import os, schemathesis
schemathesis.serializer.alias(["application/sparql-query", "text/turtle"], "text/plain")
schemathesis.serializer.alias("application/x-tar", "application/octet-stream")

@schemathesis.hook
def before_call(context, case, kwargs):  # or no request would get past "no such workspace"
    if case.path.startswith("/workspaces/{id}/"):
        case.path_parameters["id"] = os.environ["WORKSPACE"]
"""


@pytest.mark.timeout(300)
def test_no_request_gets_a_server_error(new_service, tmp_path):
    service = new_service(packages=0, max_workspaces=40)
    workspace = service.http.post("/workspaces").json()["id"]
    (tmp_path / "hooks.py").write_text(HOOKS)
    done = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"{service.url}/openapi.json", "--no-color"),
            *("--header", f"Authorization: Bearer {service.token}"),
            *("--checks", "not_a_server_error,response_schema_conformance"),
            *("--phases", "examples,coverage,fuzzing", "--max-examples", "15", "--seed", "1"),
            *("--suppress-health-check", "all", "--generation-database", "none"),
            *("--request-timeout", "60"),
        ],
        cwd=tmp_path,
        env=clean_environment(SCHEMATHESIS_HOOKS="hooks", WORKSPACE=workspace),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert service.execute("print(1)").stdout == "1\n"
