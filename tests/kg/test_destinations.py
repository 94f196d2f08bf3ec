"""What an ontology may say of destinations, and what may_reach.rq makes of it."""

import pytest
from warmgraph.kg import ADMIN, OntologyError, shipped_text
from warmgraph.kg.checker.main import check

GRANTS = """
:api a :Destination ; :name "api" ; :origin "https://API.test/" ;
    :header "Authorization" ; :secret "api" .
:cdn a :Destination ; :name "cdn" ; :origin "https://*.cdn.test" .
:eu a :Destination ; :name "eu" ; :origin "https://eu.cdn.test" ; :connectTo "10.0.0.1:8443" .
:six a :Destination ; :name "six" ; :origin "http://[2001:db8::1]" .
:unused a :Destination ; :name "unused" ; :origin "https://unused.test" .
:online a :Policy ; :name "online" ; :requires :Confined ; :mayReach :api, :cdn, :eu, :six .
:acme a :Principal ; :name "acme" ; :allowedPolicy :online, :default .
"""


@pytest.fixture
def granted(graph, edited):
    graph.apply(edited(GRANTS))

    def ask(policy="online", asker=ADMIN, **target):
        found = graph.destinations.granting(policy, asker, **target)
        return found and found.name

    return ask


def test_an_origin_is_granted_by_scheme_host_and_port(granted):
    expected = {
        "https://api.test:443": "api",
        "https://a.b.cdn.test:443": "cdn",
        "https://eu.cdn.test:443": "eu",
        "http://[2001:db8::1]:80": "six",
        **dict.fromkeys(["http://api.test:443", "https://api.test:4430", "https://a.api.test:443"]),
        **dict.fromkeys(["https://cdn.test:443", "https://acdn.test:443", "http://a.cdn.test:443"]),
        **dict.fromkeys(["https://a.cdn.test.x:443", "https://unused.test:443", "", '" || true']),
    }
    assert {origin: granted(origin=origin) for origin in expected} == expected
    assert [granted(name=name) for name in ("api", "cdn", "unused")] == ["api", None, None]


def test_no_grant_means_no_destination_and_a_principal_needs_the_policy(graph, granted):
    assert granted("default", origin="https://api.test:443") is None
    assert granted(asker=graph.principals["acme"], name="api") == "api"
    assert granted(asker=graph.principals["agent"], name="api") is None
    assert list(graph.destinations.by_policy) == ["online"]


def test_a_snapshots_policy_must_grant_a_destination_too(graph, edited):
    narrow = ':narrow a :Policy ; :name "narrow" ; :requires :Confined ; :mayReach :eu, :unused .'
    graph.apply(edited(GRANTS + narrow))
    for own, expected in (("narrow", ["eu"]), ("default", []), ("online", ["api", "eu"])):
        names = ("api", "eu", "unused")
        found = [n for n in names if graph.destinations.granting("online", ADMIN, own, name=n)]
        listed = [each.name for each in graph.destinations.open_to("online", own)]
        assert found == [name for name in listed if name in names] == expected


def test_a_policy_with_a_destination_goes_only_to_a_rung_that_shows_egress(graph, granted):
    assert [rung for rung, _ in graph.routes.route("online").chain] == ["forkserver"]
    graph.routes.set_probe("forkserver", True, frozenset(graph.routes.capabilities()) - {"Egress"})
    assert graph.routes.route("online").chain == []


SECRET = '; :header "Authorization" ; :secret "d"'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ('"https://a.test/v1"', "no user, path or query"),
        ('"https://me:hunter2@a.test"', "no user, path or query"),
        (r'"https://a.test\u0000.b.test"', "no user, path or query"),
        (r'"https://a.test\n"', "no user, path or query"),
        ('"https://a.test:70000"', "from 1 to 65535"),
        ('"https://127.1"', "in full"),
        ('"https://[0::1]"', r"as \[::1\]"),
        ('"https://a.test" ; :connectTo "10.0.0.1"', "a host and a port"),
        (f'"https://*.a.test" {SECRET}', "cannot have a wildcard"),
        (f'"http://a.test" {SECRET}', "only to a :connectTo"),
        ('"https://a.test" ; :secret "d"', "both :header and :secret"),
        ('"https://a.test" ; :header "Host" ; :secret "d"', "carries credentials"),
        ('"https://a.test" ; :header "A" ; :secret "Bearer hunter2"', "never here"),
        ('"https://a.test" . :e a :Destination ; :name "D" ; :origin "http://b"', "would both be"),
        ('"https://a.test" . :agent :mayReach :d', "Only a policy has :mayReach"),
    ],
)
def test_a_mistake_is_refused_and_no_credential_is_quoted(statements, message):
    with pytest.raises(OntologyError, match=message) as refusal:
        check(f'{shipped_text()}:d a :Destination ; :name "d" ; :origin {statements} .')
    assert "hunter2" not in str(refusal.value)
