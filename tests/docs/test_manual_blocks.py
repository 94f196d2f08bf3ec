"""Every fenced block of the manual has a test, or a reason to have none."""

import json
import re
import tomllib

import pytest
from mcp import Client, StdioServerParameters
from support.answers import refusal
from support.differential import in_python, in_service
from support.manual import BLOCKS, blocks_of, environment
from support.needs import CHECKOUT
from support.services import wait_for
from warmgraph.service.settings import Settings

SHELL, HERE = "docs/test_manual_shell.py", "docs/test_manual_blocks.py"
# A test, and the blocks that it reads.
TESTED = {
    ("docs/test_manual.py", "python_example_runs"): [
        "README python 0",
        *(f"api python {number}" for number in range(5)),
        *(f"callbacks python {number}" for number in range(4)),
        *("operations python 0", "skills python 0", "skills markdown 0"),
        *("workspaces python 0", "workspaces python 1"),
    ],
    ("docs/test_manual.py", "example_refusal_is_the_real_one"): ["api json 0"],
    (SHELL, "shell_example_runs"): [
        *("api sh 0", "callbacks sh 0", "cli sh 1", "monty sh 0"),
        *("snapshots sh 0", "sparql sh 0", "teams sh 0"),
    ],
    (SHELL, "model_example_asks_the_endpoint"): ["callbacks sh 1"],
    (SHELL, "sandbox_fusion_example_is_all_that_its_client_needs"): ["sandbox-fusion sh 0"],
    (SHELL, "remote_callers_example_runs_without_its_proxy"): ["deployment sh 3"],
    (SHELL, "serve_examples_start_a_service"): ["cli sh 0", "settings sh 0", "skills sh 0"],
    (SHELL, "session_is_what_happens"): ["cli console 0", "cli console 1"],
    (HERE, "mcp_configuration_starts_a_server"): ["mcp json 0"],
    (HERE, "log_line_has_the_real_fields"): ["operations text 0"],
    (HERE, "ontology_refusal_is_the_real_one"): ["ontology text 0"],
    (HERE, "example_case_agrees_with_python"): ["same-as-python toml 0"],
    ("docs/test_bad_package_page.py", "the_page_is_what_happens"): [
        f"bad-package console {number}" for number in range(7)
    ],
    ("service/rungs/test_health.py", "the_manuals_rung_runs"): [
        *("rungs python 0", "rungs toml 0", "rungs turtle 0")
    ],
    ("service/planning/test_light.py", "the_manuals_examples_run"): ["wasm sh 0", "rungs sparql 0"],
    ("service/access/test_teams.py", ""): ["teams turtle 0"],  # it is in the ontology of them all
    ("client/test_client_smolagents.py", "example_of_the_page_runs"): ["smolagents python 0"],
    ("kg/checker/test_ontology_lint.py", "the_manuals_examples_work"): [
        *("ontology turtle 0", "sparql sparql 0")
    ],
    ("kg/checker/test_ontology_lint.py", "the_manuals_policy_leads_to_containers"): [
        "container turtle 0"
    ],
    ("sandboxes/container/test_container.py", "the_manuals_example_runs"): ["container sh 0"],
    ("sandboxes/qemu/test_qemu.py", "the_manuals_example_runs"): ["qemu sh 0"],
}
# Those in shell are still parsed, and their flags, variables and paths looked up.
NOT_RUN = {
    "README sh 0": "is what CI itself runs",
    "CONTRIBUTING sh 0": "is what CI itself runs",
    "deployment sh 0": "pulls a base image; test_deployment.py builds on one of its own",
    "deployment sh 1": "takes minutes; test_deployment.py does the like",
    "deployment sh 2": "adds a user and a unit to the machine",
    "deployment nginx 0": "needs nginx, which CI does not have",
    "firecracker sh 0": "needs a real controller, and so KVM",
    "scaling sh 0": "needs several machines; test_cluster.py does the like on one",
    "smolagents sh 0": "only installs an extra and starts a service",
    "rungs sh 0": "runs these tests, on the reader's own rung",
    "same-as-python sh 0": "runs these tests, on the reader's own case",
}


def test_each_block_is_tested_or_has_a_reason():
    listed = [*NOT_RUN, *(name for names in TESTED.values() for name in names)]
    assert sorted(BLOCKS) == sorted(listed), "Test the block and add it to TESTED, or to NOT_RUN."
    for file, test in TESTED:
        assert f"def test_{test}" in (CHECKOUT / "tests" / file).read_text(), (file, test)


@pytest.mark.parametrize(
    "text", ["```\nx\n```", "- a\n  ```sh\n  x\n  ```", "~~~sh\nx\n~~~", "````md\n```\n````"]
)
def test_any_kind_of_fence_is_found(text):
    assert len(blocks_of("page", f"{text}\n\nProse.\n\n{text}\n")) == 2


async def test_mcp_configuration_starts_a_server(service):
    (server,) = json.loads(BLOCKS["mcp json 0"])["mcpServers"].values()
    async with Client(StdioServerParameters(**server, env=environment(service))) as client:
        result = await client.call_tool("run_python", {"code": "print(6 * 7)"})
    assert result.content[0].text.strip() == "42"


def test_log_line_has_the_real_fields(service):
    def form(line):
        return re.sub(r"\d", "0", re.sub(r"=\S+", "=", line.strip()))

    id = service.execute("").id
    line = wait_for(lambda: re.search(f".*run ended.*{id}.*\n", service.log()), "the line")
    assert form(line[0]) == form(BLOCKS["operations text 0"])


def test_ontology_refusal_is_the_real_one(service):
    text = "@prefix : <urn:warmgraph:> .\n:x a :WarmSnapshot ;\n   :derivedfrom :base ."
    refused = refusal(service.client.apply_ontology, text, dry_run=True)
    assert f"{refused.detail} {refused.fix}\n" == BLOCKS["ontology text 0"]


def test_example_case_agrees_with_python(service):
    (case,) = tomllib.loads(BLOCKS["same-as-python toml 0"])["case"]
    assert in_service(service, case) == in_python(case)


def test_proxy_example_names_the_default_address():
    host, port = (Settings.model_fields[name].default for name in ("host", "port"))
    assert f"proxy_pass http://{host}:{port};" in BLOCKS["deployment nginx 0"]
