import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.properties import seeded
from warmgraph.kg import KnowledgeGraph, UnknownName

# name: rank, enabled, and the capabilities declared or implied
NATIVE = {"NativeRuntime", "ThirdPartyLibraries", "FullLanguage"}
FORKING = {"Branching", "WarmForkFanoutCapability"}
LADDER = {
    "forkserver": (15, True, {"Confined", "HostCallbacks"} | NATIVE | FORKING),
    "local": (30, True, {"HostCallbacks"} | NATIVE),
    "monty": (0, True, {"Confined", "HostCallbacks"}),
    "wasm": (10, True, {"Confined", "HostCallbacks", "FullLanguage", "WarmForkFanoutCapability"}),
    "box": (18, True, {"Confined", "Audited", "Logged"} | NATIVE),
    "vm": (20, True, {"Confined", "Vault", "HardwareIsolation", "SeparateKernel"}),
    "off": (1, False, {"Confined"} | NATIVE),
}
MODULES = {"monty": frozenset({"math"}), "wasm": frozenset({"math", "csv"})}
UNPROBED = {"Audited", "Logged", "Vault"}
CAPABILITIES = sorted(set().union(*(has for _, _, has in LADDER.values())))
MORE_RUNGS = """
:Audited a :Capability ; :implies :Logged .
:Logged a :Capability .
:Vault a :Capability ; :name "vault" ; :implies :HardwareIsolation, :Confined .
:box a :Rung ; :name "box" ; :rank 18 ; :hasCapability :Confined, :NativeRuntime, :Audited .
:vm a :Rung ; :name "vm" ; :rank 20 ; :hasCapability :Vault .
:off a :Rung ; :name "off" ; :rank 1 ; :enabled false ; :hasCapability :Confined, :NativeRuntime .
:audited a :Policy ; :name "audited" ; :requires :Logged .
:anything a :Policy ; :name "anything" .
"""
POLICIES = {
    "default": {"Confined", "NativeRuntime"},
    "light": {"Confined"},
    "strict": {"Confined", "HardwareIsolation"},
    "trusted": {"NativeRuntime"},
    "audited": {"Logged"},
    "anything": set(),
}


def oracle(probes, policy, requires, pin, allow_unconfined, modules):
    needs = POLICIES[policy] | set(requires) | (set() if allow_unconfined else {"Confined"})
    capable = []
    for name, (down, hidden, reward) in probes.items():
        rank, enabled, has = LADDER[name]
        enabled &= set(modules) <= MODULES.get(name, set(modules))
        if enabled and not down and pin in (None, name) and needs <= has - (hidden - UNPROBED):
            capable.append((round(rank - 10 * (reward / 10 - 0.5), 6), rank, name))
    return [(name, score) for score, _, name in sorted(capable)]


capability = st.sampled_from(CAPABILITIES)
probe = st.tuples(st.sampled_from([0, 0, 1]), st.sets(capability, max_size=2), st.integers(0, 10))


@pytest.mark.slow
@settings(seeded, max_examples=150)
@given(
    probes=st.fixed_dictionaries(dict.fromkeys(LADDER, probe)),
    requires=st.lists(capability, max_size=2),
    pin=st.sampled_from([None] * 8 + list(LADDER)),
    allow_unconfined=st.booleans(),
    modules=st.lists(st.sampled_from(["math", "csv", "ssl"]), max_size=2),
)
def test_routing_equals_a_plain_oracle(edited, probes, requires, pin, allow_unconfined, modules):
    graph = KnowledgeGraph(edited(MORE_RUNGS))
    for name, (down, hidden, reward) in probes.items():
        graph.routes.set_probe(
            name, not down, frozenset(CAPABILITIES) - hidden, modules=MODULES.get(name)
        )
        graph.routes.set_reward(name, reward / 10)
    for policy in POLICIES:
        routing = graph.routes.route(policy, requires, pin, allow_unconfined, modules=modules)
        assert routing.chain == oracle(probes, policy, requires, pin, allow_unconfined, modules)
    assert sorted(name for name, _ in routing.chain + routing.rejected) == sorted(
        graph.ontology.rungs
    )
    assert not any("leaves it out" in reason for _, reason in routing.rejected)


def test_a_rung_with_no_probe_is_unavailable(shipped):
    routing = KnowledgeGraph(shipped).routes.route("trusted", allow_unconfined=True)
    assert routing.chain == []
    assert "No probe" in dict(routing.rejected)["local"]


def test_a_refusal_says_what_is_missing_and_why(graph):
    graph.routes.set_probe(
        "forkserver", True, frozenset({"NativeRuntime"}), "Fix it.", "No Landlock."
    )
    routing = graph.routes.route("default", ["HostCallbacks"])
    assert (routing.chain, routing.missing) == ([], ["Confined"])
    reasons = dict(routing.rejected)
    assert reasons["local"] == 'It lacks Confined, which policy "default" requires.'
    assert "did not show HostCallbacks, which the request requires" in reasons["forkserver"]
    assert reasons["forkserver"].endswith("No Landlock.")
    assert "--allow-unconfined" in dict(graph.routes.route("trusted").rejected)["local"]


def test_taking_confined_from_a_rung_in_turtle_changes_the_route(graph, edited):
    assert graph.routes.route("default").chain == [("forkserver", 10)]
    graph.apply(edited("", (":hasCapability :Confined, ", ":hasCapability ")))
    assert graph.routes.route("default").chain == []


def test_no_turtle_makes_a_rung_confined(graph, edited):
    tricks = """
    :local :hasCapability :Confined ; owl:sameAs :forkserver .
    :NativeRuntime :implies :Confined ; owl:sameAs :Confined .
    :hasCapability rdfs:subPropertyOf :shown, :offers .
    """
    graph.apply(edited(tricks, (':name "Confined" ; :probed true', ':name "Confined"')))
    assert graph.routes.route("default").chain == [("forkserver", 10)]


def test_a_capability_answers_to_its_name_and_its_local_name(edited):
    graph = KnowledgeGraph(edited(MORE_RUNGS))
    graph.routes.set_probe("vm", True, frozenset({"Confined"}))
    assert graph.routes.route("light", ["vault", "Vault"]).chain == [("vm", 15)]


@pytest.mark.parametrize(
    ("arguments", "kind", "suggestion"),
    [
        (("defualt",), "policy", "default"),
        (("default", ["confined"]), "capability", "Confined"),
        (("default", [], "forkservr"), "rung", "forkserver"),
    ],
)
def test_an_unknown_name_gets_a_suggestion(graph, arguments, kind, suggestion):
    with pytest.raises(UnknownName) as caught:
        graph.routes.route(*arguments)
    assert (caught.value.kind, caught.value.suggestion) == (kind, suggestion)


def test_a_reward_is_written_only_when_its_rounded_value_changes(graph):
    journal = graph.store.follow()
    graph.routes.set_reward("forkserver", 0.9999)
    assert journal.drain() == []
    graph.routes.set_reward("forkserver", 0.7)
    assert graph.routes.route("default").chain == [("forkserver", 13)]


def test_a_remembered_answer_does_not_outlast_a_write(graph):
    assert graph.routes.route("default").chain == [("forkserver", 10)]
    graph.routes.set_reward("forkserver", 0.5)
    assert graph.routes.route("default").chain == [("forkserver", 15)]
    graph.routes.set_probe("forkserver", False, frozenset())
    assert graph.routes.route("default").chain == []


def test_a_rung_that_is_set_aside_serves_a_workspace_on_what_it_had_shown(graph, edited):
    def serves(policy, shown, **more):
        routing = graph.routes.route(
            policy, ["Workspaces"], "forkserver", shown_before=shown, **more
        )
        return [name for name, _ in routing.chain] == ["forkserver"]

    shown = {"Confined", "NativeRuntime", "Workspaces"}
    graph.routes.set_probe("forkserver", False, frozenset())
    assert serves("default", shown)
    assert not serves("default", None)
    assert not serves("default", set())
    assert not serves("default", shown - {"Workspaces"})
    assert not serves("strict", shown)
    assert not serves("trusted", shown, asker=graph.principals["agent"])
    assert not serves("trusted", shown - {"Confined"})
    assert serves("trusted", shown - {"Confined"}, allow_unconfined=True)
    graph.apply(edited("", (":hasCapability :Confined, ", ":hasCapability ")))
    assert not serves("default", shown)
