"""Builds the history's record of a run, from parts that are worked out once and then shared."""

import time
from collections.abc import Mapping
from dataclasses import replace

from ...kg import Ancestry, Decision, Environment, Execution, Journal, KnowledgeGraph, Routing
from ...kg.core.terms import minted
from ...kg.history.records import Outcome
from ...sandboxes.protocol import SandboxResult, Unfit
from .environments import Environments
from .memo import Memo


class Recorder:
    """Works out a run's ancestry and routing decision, and gives its record to the journal."""

    def __init__(self, graph: KnowledgeGraph, journal: Journal, environments: Environments) -> None:
        self._graph = graph
        self.journal = journal
        self.environments = environments
        self._decisions = Memo[tuple[object, ...], Decision](1024)
        self._ancestries = Memo[tuple[object, ...], Ancestry](1024)

    def end(self, execution: Execution, result: SandboxResult) -> None:
        """Complete a run's record from its result, and queue it for the journal."""
        rung = execution.decision.rung
        snapshot = execution.ancestry.id
        if result.node and not execution.workspace and snapshot in self._graph.tree.views:
            execution.environment = self.environments.of(snapshot, rung, result.node)
        else:  # a package may have been installed while it ran
            execution.environment = self.environments.refreshed(
                execution.environment, rung, result.node
            )
        if result.snapshot != snapshot:
            execution.ancestry = self.ancestry(result.snapshot)
        execution.status = result.status
        execution.ended_at = time.time()
        execution.node = result.node
        execution.cpu_ms = result.cpu_ms
        execution.peak_memory_bytes = result.peak_memory_bytes
        self.journal.ended(execution)

    def note_packages(self, workspace_id: str, environment: Environment) -> None:
        """Record that a workspace's calls and commands under way can now import more."""
        for execution in list(self.journal.under_way.values()):
            if execution.workspace == workspace_id:
                execution.environment = environment
                self.journal.started(execution)

    def ancestry(self, snapshot_id: str | None) -> Ancestry:
        """Return a snapshot and its ancestors, by the names that they have now."""
        tree = self._graph.tree
        view = tree.views.get(snapshot_id or "")
        key = (snapshot_id, view and view.names, tree.edition)
        if (found := self._ancestries.get(key)) is None:
            includes = [snapshot_id] if snapshot_id and not view else []
            step = view
            while step:
                includes += [step.id, *(f"{step.recipe.owner}/{name}" for name in step.names)]
                step = tree.views.get(step.parent or "")
            name = view.name if view else None
            found = self._ancestries[key] = Ancestry(snapshot_id or "", name or "", tuple(includes))
        return found

    def decision(
        self, routing: Routing, principal: str, rung: str, failures: Mapping[str, str]
    ) -> Decision:
        """Return why a route leads to a rung. `failures` has the reasons of those tried before."""
        key = (self._graph.routes.edition, principal, rung, routing.key, *failures.items())
        if (found := self._decisions.get(key)) is None:
            found = self._decisions[key] = self._decide(routing, principal, rung, failures)
        return found

    def _decide(
        self, routing: Routing, principal: str, chosen: str, failures: Mapping[str, str]
    ) -> Decision:
        ontology = self._graph.ontology
        # What follows the colon quotes the code, and code is never recorded.
        required_by = {name: who.partition(":")[0] for name, who in routing.required_by.items()}
        rejected = dict(replace(routing, required_by=required_by).rejected)
        verdicts: list[tuple[str, Outcome, str]] = []
        passed_over: list[str] = []
        outranks = True
        for rung in (each.name for each in self._graph.routes.rungs()):
            if rung == chosen:
                outranks = False
                verdicts.append((rung, "chosen", "It was the best capable rung that could start."))
            elif rung in failures:
                verdicts.append((rung, "failed", failures[rung]))
            elif rung in rejected:
                verdicts.append((rung, "rejected", rejected[rung]))
            elif outranks:
                verdicts.append((rung, "unused", "It was capable, but had failed lately."))
            else:
                verdicts.append((rung, "unused", "It was capable, and came later in the order."))
            if rung != chosen and (outranks or rung in failures):
                passed_over.append(ontology.rungs[rung])
        policy = str(routing.asked["policy"])
        return Decision(
            principal=principal,
            principal_iri=ontology.principals.get(principal)
            or minted("principal", principal).value,
            policy=policy,
            policy_iri=ontology.policies.get(policy) or minted("policy", policy).value,
            rung=chosen,
            rung_iri=ontology.rungs.get(chosen) or minted("rung", chosen).value,
            needs=tuple(sorted(routing.needs)),
            verdicts=tuple(verdicts),
            passed_over=tuple(passed_over),
        )


def reason_for(failure: Exception) -> str:
    """Return why a rung was given up. An unfit rung's own words may quote code or output."""
    if not isinstance(failure, Unfit):
        return f"It could not start the run: {str(failure)[:300]}"
    if failure.result:
        return "It ran the code, and its answer might not have been Python's."
    return "It could not take this job, or was still building its snapshot."
