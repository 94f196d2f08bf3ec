"""Each mistake in Turtle is refused by name. The rules run in this process, to save time."""

import pytest
from warmgraph.kg import OntologyError, shipped_text
from warmgraph.kg.checker.main import check

SHIPPED = shipped_text()
SNAPSHOT = ':x a :WarmSnapshot ; :name "x" ; :derivedFrom :base'
EXPORTED = f"{SNAPSHOT} ; :madeAtRunTime true"

ADDITIONS = {
    "misspelt property": (":x a :WarmSnapshot ; :derivedfrom :base .", "mean :derivedFrom?"),
    "misspelt class": (':x a :Polcy ; :name "x" .', "Did you mean :Policy?"),
    "unknown capability": (":light :requires :Confind .", "unknown capability, :Confind"),
    "capability as text": (':light :requires "Confined" .', "point to a :Capability"),
    "unknown parent": (":x a :WarmSnapshot ; :derivedFrom :nunpy .", "Did you mean :numpy?"),
    "missing parent": (':x a :WarmSnapshot ; :name "x" .', ":x has no parent"),
    "second parent": (f"{SNAPSHOT}, :numpy .", "more than one :derivedFrom (:base, :numpy)"),
    "parent is a rung": (":x a :WarmSnapshot ; :derivedFrom :local .", "point to the parent"),
    "cycle": (
        ":x a :WarmSnapshot ; :derivedFrom :y . :y a :WarmSnapshot ; :derivedFrom :x .",
        "cycle: :x -> :y -> :x",
    ),
    "cycle through the root": (":base :derivedFrom :numpy .", "cycle: :base -> :numpy -> :base"),
    "setup on the root": (':base :setup "x = 1" .', "The root :base has :setup"),
    "duplicate snapshot": (f'{SNAPSHOT} ; :name "numpy" .', 'Duplicate snapshot name "numpy"'),
    "duplicate policy": (':x a :Policy ; :name "light" .', 'Duplicate policy name "light"'),
    "second Confined": (':x a :Capability ; :name "Confined" .', "Duplicate capability name"),
    "name like an id": (f'{SNAPSHOT} ; :name "0123456789abcdef" .', "looks like a snapshot id"),
    "no name": (":x a :Policy .", ":x has no :name"),
    "no type": (':x :name "x" ; :imports "csv" .', "add `a :WarmSnapshot`"),
    "two kinds": (":local a :Policy .", ":local is both a rung and a policy"),
    "blank node": ("[] a :WarmSnapshot ; :derivedFrom :base .", "not as a blank node"),
    "rank as text": (':x a :Rung ; :name "x" ; :rank "high" .', ':x has :rank "high"'),
    "ill-typed rank": (
        ':x a :Rung ; :name "x" ; :rank "a"^^xsd:integer .',
        ':x has :rank "a"^^xsd:integer',
    ),
    "tagged name": (f'{SNAPSHOT} ; :name "y"@en .', 'has :name "y"@en, which is not'),
    "double": (":agent :maxTimeoutS 1.5e+01 .", 'has :maxTimeoutS "15"^^xsd:double, which'),
    "ban by wheel": ('[] a :PackageBan ; :requirement "six-1.0-py3-none-any.whl" .', '"six==1.0"'),
    "second rank": (":local :rank 1 .", "more than one :rank"),
    "import with code": (f'{SNAPSHOT} ; :imports "os; x" .', "not a module's name"),
    "package by URL": (f'{SNAPSHOT} ; :package "a @ file:///a" .', "not a plain requirement"),
    "package by path": (f'{SNAPSHOT} ; :package "a.whl" .', "not a plain requirement"),
    "package as option": (f'{SNAPSHOT} ; :package "-r x" .', "not a plain requirement"),
    "ban with marker": ("[] a :PackageBan ; :requirement \"a; os_name=='x'\" .", "not a plain"),
    "faked probe": (":local :shown :Confined .", ":shown, which only the service writes"),
    "faked offer": (":offers :computed false . :local :offers :Confined .", "only the service"),
    "faked parent": (":x a :WarmParent .", ":WarmParent, which only the service writes"),
    "unprobed built-in": (":Confined :probed false .", "always probed"),
    "pins by hand": (f'{SNAPSHOT} ; :resolved "a==1" .', "Only an exported snapshot"),
    "escaping file": (f'{EXPORTED} ; :file "{"0" * 64} ../x" .', "leaves the work directory"),
    "policy shed": (
        f"{SNAPSHOT} ; :policy :strict . :y a :WarmSnapshot ; :derivedFrom :x ; :policy :light .",
        'inherits "strict"',
    ),
    "triple term": (":x rdfs:seeAlso <<( :a :b :c )>> .", "triple term"),
}


def refusal(text):
    with pytest.raises(OntologyError) as caught:
        check(text)
    return caught.value


@pytest.mark.slow
@pytest.mark.parametrize(("added", "message"), ADDITIONS.values(), ids=ADDITIONS)
def test_a_mistake_is_refused_by_name(added, message):
    assert message in str(refusal(SHIPPED + added))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        (SHIPPED.replace(':name "default"', ':name "usual"'), 'no policy named "default"'),
        (SHIPPED.replace(':name "base"', ':name "root"'), 'no root snapshot named "base"'),
    ],
    ids=["empty", "comment", "no default", "no base"],
)
def test_an_omission_is_refused_by_name(text, message):
    assert message in refusal(text).detail


@pytest.mark.parametrize(
    ("added", "line", "column"),
    [
        (':x a :Policy\n  :name "x" .', 2, 3),
        ("# :derivedfrom\n:x a :WarmSnapshot ;\n   :derivedfrom :base .", 3, 4),
        (':x a :Rung ; :name ":rank. " ;\n :rank "high" .', 2, 2),
        ('[] a :PackageBan ;\n :requirement "-r x" .', 2, 15),
    ],
    ids=["syntax", "misspelling", "shape", "blank node"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_refusal_gives_the_place(added, line, column, newline):
    error = refusal((SHIPPED + added).replace("\n", newline))
    assert (error.line, error.column) == (SHIPPED.count("\n") + line, column)
