"""Statements that are well formed and do nothing are refused or named."""

import pytest
from warmgraph.kg import Ontology, OntologyError, shipped_text
from warmgraph.kg.checker import slips
from warmgraph.kg.checker.document import Document

PREFIXES = "@prefix : <urn:warmgraph:> . @prefix acme: <http://acme.example/> .\n"


def ban(requirement):
    return Document(f'{PREFIXES}[] a :PackageBan ; :requirement "{requirement}" .')


@pytest.mark.parametrize("empty", ["a==4.9.0,==4.10.0", "a<1.2,>=1.10", "a<0", "a==1.*,!=1.*"])
def test_a_ban_that_no_version_can_match_is_a_fault(empty):
    (fault,) = slips.empty_bans(ban(empty))
    assert empty in fault.detail and fault.line == 2


@pytest.mark.parametrize(
    "sound", ["a", "a>1.0,<1.0.1", "a==1.0rc1", "urllib3", "a==1+cpu", "py-3to2"]
)
def test_a_sound_ban_passes(sound):
    assert slips.empty_bans(ban(sound)) == slips.versions_in_names(ban(sound)) == []


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("humanize-4.9.0", "humanize==4.9.0"),
        ("urllib3-1.26.0rc1", "urllib3==1.26.0rc1"),
        ("typing_extensions-4.0.1-py3-none-any", "typing_extensions==4.0.1"),
    ],
)
def test_a_version_in_a_bans_name_is_named(written, meant):
    (warning,) = slips.versions_in_names(ban(written))
    assert warning.fix == f'Did you mean "{meant}"?'


def test_our_terms_under_another_prefix_are_named_and_other_vocabularies_are_not():
    text = f"""{PREFIXES}acme:b a acme:PackageBan ; <urn:warmgraph#maxMemoryMb> 1 ; acme:ticket 7 ;
        acme:status 1 ; <http://xmlns.com/foaf/0.1/name> "b" ."""
    warnings = slips.borrowed_terms(Document(text), Document(shipped_text()).graph)
    assert sorted(each.fix.split()[3] for each in warnings) == [":PackageBan,", ":maxMemoryMb,"]


@pytest.mark.slow
def test_what_the_first_release_let_pass_is_refused_unless_it_has_served():
    text = shipped_text() + ':x a :WarmSnapshot ; :derivedFrom :base ; :setup "def f(:" .'
    with pytest.raises(OntologyError, match="The :setup of :x is not valid Python"):
        Ontology.parse(text)
    for excuse in ({"has_served": True}, {"checks_setup": False}):
        assert "not valid Python" in Ontology.parse(text, **excuse).warnings[0]
