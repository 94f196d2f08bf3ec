"""Which rungs may run something, or the refusal that says why none may."""

from collections.abc import Sequence

from ..kg import KnowledgeGraph, Routing, Snapshot
from .problems import Refusal


class Router:
    def __init__(self, graph: KnowledgeGraph, allow_unconfined: bool) -> None:
        self._graph, self._allow_unconfined = graph, allow_unconfined

    def route(
        self,
        snapshot: Snapshot | None,
        policy: str | None,
        requires: Sequence[str] = (),
        pin: str | None = None,
    ) -> Routing:
        """route.rq. Captured state is tied to the rung that holds it."""
        if snapshot and snapshot.recipe.captured and snapshot.live:
            if pin not in (None, *snapshot.live):
                detail = f"Branch point {snapshot.id} lives on {snapshot.live[0]}, and cannot move."
                raise Refusal(422, "no_rung", detail, "Leave `rung` out.")
            pin = snapshot.live[0]
        return self.route_under(snapshot.policy if snapshot else None, policy, requires, pin)

    def route_under(
        self, inherited: str | None, policy: str | None, requires: Sequence[str], pin: str | None
    ) -> Routing:
        """A request may add to what its snapshot's policy requires, but not take away."""
        if policy is not None and inherited and policy != inherited:
            self._graph.route(inherited)  # refuses a policy that is no longer there
            requires = [*requires, *self._graph.policies()[inherited]]
        if policy is None:
            policy = inherited or "default"
        routing = self._graph.route(policy, requires, pin, self._allow_unconfined)
        if not routing.chain:
            raise self._no_rung(routing, policy)
        return routing

    def _no_rung(self, routing: Routing, policy: str) -> Refusal:
        if missing := routing.missing:
            by_policy = set(missing) <= set(self._graph.policies()[policy])
            asker = f'policy "{policy}"' if by_policy else "the request"
            cause = f"No rung offers {' and '.join(missing)}, which {asker} requires."
        else:
            cause = f'No rung can serve this request under policy "{policy}".'
        reasons = [f"{rung}: {reason}" for rung, reason in routing.rejected]
        fixes = [rung.fix for rung in self._graph.rungs() if rung.fix and rung.enabled]
        general = (
            "Ask for less, choose another policy, or give a rung what it lacks in the ontology. "
            "An unconfined rung runs code only under --allow-unconfined."
        )
        rejected = [{"rung": rung, "reason": reason} for rung, reason in routing.rejected]
        detail = "\n".join([cause, *reasons])
        return Refusal(422, "no_rung", detail, " ".join(fixes) or general, rejected=rejected)
