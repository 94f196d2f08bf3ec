"""Revoking a principal's tokens, in process."""

import asyncio
from contextlib import closing

import pytest
from warmgraph.kg import Ontology, shipped_text
from warmgraph.service.access.in_flight import InFlightRequests
from warmgraph.service.access.tokens import Tokens
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.state import State, cache_directory

TEAM = ':team a :Principal ; :name "team" ; :may :Execute .'


async def test_revoking_ends_tokens_and_requests_even_if_the_disk_fails(tmp_path):
    ontology = Ontology.parse(f"{shipped_text()}\n{TEAM}".encode(), cache_directory())
    in_flight = InFlightRequests()

    async def request():
        with in_flight.track("team", ("Execute",)):
            await asyncio.sleep(5)

    with closing(State(tmp_path)) as state:
        tokens = Tokens(state)
        token = tokens.create("team", ontology)
        running = asyncio.create_task(request())
        await asyncio.sleep(0)
        (tmp_path / "tokens.json").unlink()
        (tmp_path / "tokens.json").mkdir()
        with pytest.raises(OSError, match="Is a directory"):
            tokens.revoke("team", ontology, in_flight)
    assert not tokens.holder(token.encode())
    with pytest.raises(Refusal, match="lost its access"):
        await running
