"""The life of a principal's tokens, in process."""

import asyncio
import hashlib
import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from warmgraph.kg import Principal
from warmgraph.service import audit
from warmgraph.service.access.in_flight import InFlightRequests
from warmgraph.service.access.tokens import Tokens
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.state import State


def declaring(**principals):
    return SimpleNamespace(principals=principals)


TEAM = declaring(team="urn:acme:team")
NAMESAKE = declaring(team="urn:acme:contractor")


@pytest.fixture
def state(tmp_path):
    with closing(State(tmp_path / "state")) as opened:
        yield opened


def start(state, ontology=TEAM, in_flight=None, **options):
    return Tokens(state, ontology, in_flight or InFlightRequests(), **options)


def verdict(tokens, secret):
    try:
        return tokens.require_active(secret.encode()).principal
    except Refusal as refusal:
        return refusal.detail


async def under_way(in_flight, token):
    async def request():
        with in_flight.track(Principal("team", frozenset(), token=token.id), ("Execute",)):
            await asyncio.sleep(60)

    task = asyncio.create_task(request())
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("passing", [declaring(), declaring(Team="urn:acme:team"), NAMESAKE])
def test_a_passing_ontology_only_suspends_tokens_also_across_restarts(state, passing, tmp_path):
    tokens = start(state)
    secret, token = tokens.create("team")
    assert tokens.affected_by(passing) == {"suspended": {"team": 1}, "resumed": {}}
    with audit.writing_to(tmp_path / "audit"):
        tokens.follow(passing)
        assert "suspended" in verdict(tokens, secret)
        tokens = start(state, passing)
        assert "suspended" in verdict(tokens, secret)
        assert tokens.affected_by(TEAM) == {"suspended": {}, "resumed": {"team": 1}}
        tokens.follow(TEAM)
    assert verdict(tokens, secret) == "team"
    lines = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    events = ["tokens_suspended", "tokens_suspended", "tokens_resumed"]
    assert [(each["event"], each["ids"]) for each in lines] == [(e, [token.id]) for e in events]


def test_a_namesakes_tokens_are_its_own(state):
    tokens = start(state)
    first, _ = tokens.create("team")
    tokens.follow(NAMESAKE)
    second, _ = tokens.create("team")
    assert verdict(tokens, second) == "team" and "suspended" in verdict(tokens, first)
    tokens.follow(TEAM)
    assert verdict(tokens, first) == "team" and "suspended" in verdict(tokens, second)


def test_a_suspended_token_can_be_revoked_for_good(state):
    secret, _ = start(state).create("team")
    assert start(state, declaring()).revoke("team") == (1, True)
    assert "no longer" in verdict(start(state), secret)


def test_a_token_expires_and_is_listed_for_a_week(state):
    now = [1e9]
    secret, _ = start(state, clock=lambda: now[0]).create("team", expires_in_s=60)
    tokens = start(state, clock=lambda: now[0])
    now[0] += 59
    assert verdict(tokens, secret) == "team"
    now[0] += 1
    assert verdict(tokens, secret) == "The token expired at 2001-09-09T01:47:40.000Z."
    tokens.create("team")
    assert [each["state"] for each in tokens.listing()] == ["expired", "active"]
    now[0] += 7 * 24 * 3600
    tokens.create("team")
    assert [each["state"] for each in tokens.listing()] == ["active", "active"]


def test_a_token_of_the_first_release_goes_to_the_first_principal_seen_under_its_name(state):
    stored = {"principal": "team", "made": "2026-12-25T20:19:25.009Z"}
    state.write("tokens.json", json.dumps({hashlib.sha256(b"wg_old").hexdigest(): stored}).encode())
    assert "suspended" in verdict(start(state, declaring()), "wg_old")
    assert verdict(start(state), "wg_old") == "team"
    assert "suspended" in verdict(start(state, NAMESAKE), "wg_old")
    assert start(state).listing()[0].items() >= {**stored, "state": "active"}.items()


async def test_revoking_or_suspending_a_token_ends_its_requests_alone(state):
    in_flight = InFlightRequests()
    tokens = start(state, in_flight=in_flight)
    _, first = tokens.create("team")
    _, second = tokens.create("team")
    revoked = await under_way(in_flight, first)
    spared = await under_way(in_flight, second)
    tokens.revoke("team", first.id)
    with pytest.raises(Refusal, match="lost its access"):
        await revoked
    assert not spared.done()
    tokens.follow(NAMESAKE)
    with pytest.raises(Refusal, match="lost its access"):
        await spared


async def test_a_revocation_that_cannot_be_saved_holds_and_is_saved_later(state):
    tokens = start(state)
    secret, _ = tokens.create("team")
    file = state.path / "tokens.json"
    kept = file.rename(state.path / "kept")
    file.mkdir()
    with pytest.raises(OSError, match="Is a directory"):
        tokens.create("team")
    assert tokens.revoke("team") == (1, False)
    assert "no longer" in verdict(tokens, secret)
    file.rmdir()
    kept.rename(file)
    await state.save_deferred()
    assert "no longer" in verdict(start(state), secret)
