"""What the graph says of executions, as lines of N-Quads, which load faster than `Quad` objects."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache

from pyoxigraph import Literal, NamedNode

from ..core.terms import NS, literal, minted, term
from ..core.times import timestamp
from .records import RUNNING, Ancestry, Decision, Environment, Execution, Gap, SharedPart

# The span of a cohort. The named queries subtract it: the engine may swap the operands of a sum,
# and cannot add a time to a duration.
PERIOD_S = 600
_DAY_S = 86_400

Facts = Iterable[tuple[str, object]]


@cache
def _written(name: str) -> str:
    return str(term(name))


def statements(subject: object, facts: Facts, graph: str = ":history") -> list[str]:
    """Return a line for each property and value. A value is an RDF term, or one as written."""
    start = f"{subject} "
    end = f" {_written(graph)} .\n"
    return [f"{start}{_written(prop)} {value}{end}" for prop, value in facts]


def _time(moment: float) -> str:
    return f'"{timestamp(moment)}"^^{_written("xsd:dateTime")}'


def part_node(part: SharedPart) -> str:
    """Return the IRI of an environment, ancestry or decision, as written."""
    return f"<{NS}{type(part).__name__.lower()}:{part.key}>"


def snapshot_node(id: str, declared: Mapping[str, str]) -> NamedNode:
    """Return a snapshot's IRI: the one under which it is declared now, or else one from its id."""
    return NamedNode(declared[id]) if id in declared else minted("snapshot", id)


def part_statements(part: SharedPart) -> list[str]:
    """Return the lines that describe an environment, ancestry or decision."""
    lines: list[str] = []
    facts: list[tuple[str, object]] = [("rdf:type", term(f":{type(part).__name__}"))]
    match part:
        case Environment():
            for name, version, source in part.held:
                held = minted("installation", name, version, source)
                facts.append((":holds", held))
                texts = {":name": name, ":version": version, ":source": source}
                lines += statements(held, [("rdf:type", term(":Installation")), *_literals(texts)])
        case Ancestry():
            facts += _literals({":usedId": part.id, ":usedName": part.name})
            facts += [(":includes", literal(each)) for each in part.includes]
        case Decision():
            facts += _literals(
                {":askedBy": part.principal, ":askedPolicy": part.policy, ":chose": part.rung}
            )
            facts.append(("prov:wasAttributedTo", NamedNode(part.principal_iri)))
            facts += [(":needed", literal(each)) for each in part.needs]
            for position, (rung, outcome, reason) in enumerate(part.verdicts):
                verdict = minted("verdict", part.key, rung)
                facts.append((":verdict", verdict))
                texts = {":rungName": rung, ":outcome": outcome, ":because": reason}
                lines += statements(verdict, [(":position", literal(position)), *_literals(texts)])
    return lines + statements(part_node(part), facts)


def cohort_of(execution: Execution) -> str:
    """Return the IRI, as written, of the runs that have this one's parts and period.

    A run under way has a cohort of its own, since what is said of it is taken back when it ends.
    """
    if execution.status == RUNNING:
        return str(minted("cohort", execution.id))
    environment, ancestry, decision = execution.parts
    period = int(execution.started_at // PERIOD_S)
    return f"<{NS}cohort:{period}:{environment.key}:{ancestry.key}:{decision.key}>"


def cohort_statements(execution: Execution, graph: str = ":history") -> list[str]:
    """Return the lines that describe a run's cohort, and say when its parts were in use."""
    period = _time(execution.started_at // PERIOD_S * PERIOD_S)
    day = int(execution.started_at // _DAY_S)
    facts = [
        (":period", period),
        (":sawEnvironment", part_node(execution.environment)),
        (":ancestry", part_node(execution.ancestry)),
        (":decision", part_node(execution.decision)),
    ]
    lines = statements(cohort_of(execution), facts, graph)
    for part in (execution.environment, execution.ancestry):
        use = minted("use", execution.id if execution.status == RUNNING else str(day), part.key)
        lines += statements(part_node(part), [(":usedOn", use)], graph)
        lines += statements(use, [(":day", _time(day * _DAY_S)), (":usedIn", period)], graph)
    return lines


def execution_statements(
    execution: Execution, declared: Mapping[str, str], graph: str = ":history"
) -> list[str]:
    """Return the lines that describe a run. `declared` has declared snapshots' IRIs, by id."""
    facts: list[tuple[str, object]] = [
        *_decided(execution.decision),
        (":id", literal(execution.id)),
        (":status", literal(execution.status)),
        ("prov:startedAtTime", _time(execution.started_at)),
        (":environment", part_node(execution.environment)),
        (":cohort", cohort_of(execution)),
    ]
    if id := execution.ancestry.id:
        facts += [("prov:used", snapshot_node(id, declared)), (":snapshotId", literal(id))]
    if execution.ended_at is not None:
        facts.append(("prov:endedAtTime", _time(execution.ended_at)))
    if execution.workspace:
        facts.append((":inWorkspace", minted("workspace", execution.workspace)))
    if execution.node:
        facts.append((":onNode", literal(execution.node)))
    if execution.cpu_ms is not None:
        facts.append((":cpuMs", Literal(f"{execution.cpu_ms:.3f}", datatype=term("xsd:decimal"))))
    if execution.peak_memory_bytes is not None:
        facts.append((":peakMemoryBytes", literal(execution.peak_memory_bytes)))
    for name, iri in (execution.reached or {}).items():
        facts += [(":reached", NamedNode(iri)), (":reachedName", literal(name))]
    facts += [(":refused", literal(host)) for host in execution.refused or ()]
    lines: list[str] = []
    for key, value in execution.labels.items():
        label = minted("label", execution.id, key)
        facts.append((":label", label))
        lines += statements(label, [(":key", literal(key)), (":value", literal(value))], graph)
    return lines + statements(minted("execution", execution.id), facts, graph)


def coverage_statements(complete_since: float, gaps: Sequence[Gap]) -> list[str]:
    """Return the lines that say how far back the history is complete, and where it is not."""
    facts: list[tuple[str, object]] = [(":completeSince", _time(complete_since))]
    lines: list[str] = []
    for number, gap in enumerate(gaps):
        node = minted("gap", str(number))
        facts.append((":gap", node))
        span = [(":from", _time(gap.start)), (":until", _time(gap.end))]
        lines += statements(node, [*span, (":because", literal(gap.reason))], ":runtime")
    return lines + statements(term(":history"), facts, ":runtime")


@lru_cache(maxsize=256)
def _decided(decision: Decision) -> list[tuple[str, object]]:
    """Return the properties and values that a run has from its decision."""
    facts = [
        ("rdf:type", term(":Execution")),
        ("rdf:type", term("prov:Activity")),
        ("prov:wasAssociatedWith", NamedNode(decision.principal_iri)),
        (":underPolicy", NamedNode(decision.policy_iri)),
        *([(":onRung", NamedNode(decision.rung_iri))] if decision.rung_iri else []),
        *((":passedOver", NamedNode(iri)) for iri in decision.passed_over),
    ]
    return [(prop, str(value)) for prop, value in facts]


def _literals(texts: Mapping[str, str]) -> list[tuple[str, object]]:
    """Return properties with their texts as literals, leaving out those that are empty."""
    return [(prop, literal(text)) for prop, text in texts.items() if text]
