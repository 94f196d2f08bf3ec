"""The table of refusal codes."""

import ast
from pathlib import Path

from warmgraph.service.schema.codes import CODES
from warmgraph.service.schema.refusals import Refusal

ROOT = Path(__file__).parents[3]
TAKE_A_CODE = {"Refusal", "JobRefused", "QueryError", "SnapshotRefused"}


def test_every_code_that_is_raised_is_in_the_table():
    raised = {
        node.args[0].value
        for part in ("kg", "sandboxes", "service")
        for path in (ROOT / part).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in TAKE_A_CODE
        and node.args
        and isinstance(node.args[0], ast.Constant)
    }
    assert {"queue_full", "env_too_late", "too_deep"} <= raised <= CODES.keys()


def test_a_quota_that_will_free_itself_asks_for_a_retry():
    lasting = Refusal("quota_exceeded", "", "")
    temporary = Refusal("quota_exceeded", "", "", temporary=True)
    assert (lasting.status, lasting.retry_after_s) == (403, None)
    assert (temporary.status, temporary.retry_after_s) == (429, 1)
