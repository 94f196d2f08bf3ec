"""What the graph says about a snapshot: its recipe, and its share of the closure."""

from collections.abc import Iterator, Mapping

from pyoxigraph import Literal, NamedNode, Quad

from ..core.model import Recipe, Snapshot
from ..core.principals import principal_node
from ..core.terms import DECLARED, INFERRED, RUNTIME, TYPE, literal, minted, term
from .forest import Forest


def recipe_facts(recipe: Recipe) -> Iterator[tuple[str, Literal]]:
    """Yield a recipe as properties and values, the same in the graph, an export and on disk."""
    values = {
        ":imports": recipe.imports,
        ":package": recipe.packages,
        ":resolved": [f"{name}=={version}" for name, version in recipe.resolved],
        ":setup": [recipe.setup] if recipe.setup else [],
        ":file": [f"{digest} {path}" for path, digest in recipe.files],
        ":captured": [recipe.captured] if recipe.captured else [],
        ":madeBy": [recipe.owner] if recipe.owner else [],
    }
    return ((prop, literal(value)) for prop, texts in values.items() for value in texts)


def distribution_quads(name: str, version: str) -> list[Quad]:
    """Return the quads that describe one version of an installed package."""
    node = minted("distribution", name, version)
    return [
        Quad(node, TYPE, term(":Distribution"), RUNTIME),
        Quad(node, term(":name"), literal(name), RUNTIME),
        Quad(node, term(":version"), literal(version), RUNTIME),
    ]


def snapshot_quads(snapshot: Snapshot, views: Mapping[str, Snapshot], forest: Forest) -> list[Quad]:
    """Return every quad about a snapshot: what is declared, observed and inherited."""
    node = NamedNode(snapshot.iri)
    declared = forest.declared.get(snapshot.id)
    home = DECLARED if declared else RUNTIME
    quads = [Quad(node, TYPE, term(":WarmSnapshot"), home)]

    def say(prop: str, value: NamedNode | Literal, graph: NamedNode = INFERRED) -> None:
        quads.append(Quad(node, term(prop), value, graph))

    for prop, value in recipe_facts(snapshot.recipe):
        say(prop, value, home)
    for name in snapshot.names:
        say(":name", literal(name), home if declared and name in declared.names else RUNTIME)
    if snapshot.keep_warm:
        say(":keepWarm", literal(True), home)
    if not declared or declared.exported:
        say(":madeAtRunTime", literal(True), home)
    for alias in declared.iris[1:] if declared else ():
        quads.append(Quad(NamedNode(alias), term("owl:sameAs"), node, INFERRED))

    ancestor = snapshot.parent
    while ancestor:
        above = NamedNode(views[ancestor].iri)
        direct = ancestor == snapshot.parent
        if direct:
            say(":parent", above)
        say(":derivedFrom", above, home if direct else INFERRED)
        say("prov:wasDerivedFrom", above)
        ancestor = views[ancestor].parent

    say("rdf:type", term("prov:Entity"))
    provides = term(":provides")
    quads.extend(Quad(node, provides, Literal(module), INFERRED) for module in snapshot.provides)
    for name, version in snapshot.holds:
        say(":holds", minted("distribution", name, version))
    if snapshot.policy:
        say(":policyName", literal(snapshot.policy))
    if snapshot.owner:
        say(":owner", principal_node(forest.ontology.owners, snapshot.owner))
    if snapshot.superseded:
        say(":superseded", literal(True))
    say(":id", literal(snapshot.id))
    say(":depth", literal(snapshot.depth))
    say(":size", literal(len(snapshot.provides)))
    say(":pure", literal(snapshot.pure))
    say(":layer", literal(snapshot.layer or ""))
    say(":state", literal(snapshot.state), RUNTIME)
    if snapshot.reason:
        say(":reason", literal(snapshot.reason), RUNTIME)
    return quads
