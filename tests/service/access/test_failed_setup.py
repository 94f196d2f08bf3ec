"""What a principal learns from the failure of setup code."""

import pytest
from support.answers import refusal
from warmgraph.client import Client
from warmgraph.kg import shipped_text

ONTOLOGY = f"""{shipped_text()}
:team a :Principal ; :name "team" ; :may :Execute, :CreateSnapshot .
:db a :WarmSnapshot ; :name "db" ; :derivedFrom :base ; :setup "print('hunter2'); int('hunter2')" .
"""


@pytest.mark.slow
def test_a_failure_quotes_setup_code_only_to_those_who_may_read_it(new_service):
    service = new_service()
    service.client.apply_ontology(ONTOLOGY)
    assert "hunter2" in refusal(service.client.execute, "", snapshot="db").detail
    with Client(service.url, service.client.create_token("team")) as team:
        assert "mine" in refusal(team.create_snapshot, setup="int('mine')").detail
        for refused in (
            refusal(team.create_snapshot, parent="db", setup="1"),
            refusal(team.execute, "", snapshot="db"),
            refusal(team.workspace, snapshot="db"),
        ):
            assert refused.code == "setup_failed" and "ValueError" in refused.detail
            assert "hunter2" not in str(vars(refused))
