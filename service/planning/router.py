"""Which rungs may run something, or the refusal that says why none may."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import suppress

from ...kg import ADMIN, KnowledgeGraph, Principal, Routing, Snapshot
from ...sandboxes.host.purity import pure_python
from ..access.permissions import require_policy
from ..rungs.health import Health
from ..rungs.interpreter import Guests
from ..schema.refusals import Refusal
from ..schema.requests import ExecuteRequest
from ..snapshots.manager import Snapshots
from .portability import NATIVE
from .requirements import Demands, read_demands

_MOST_REMEMBERED = 1000
_READ_ON_THE_LOOP = 500


class Router:
    def __init__(
        self,
        graph: KnowledgeGraph,
        health: Health,
        snapshots: Snapshots,
        guests: Guests,
        allow_unconfined: bool,
    ) -> None:
        self._graph, self._health, self._snapshots, self._guests = graph, health, snapshots, guests
        self._allow_unconfined = allow_unconfined
        self._reading = asyncio.Lock()
        self._baked: dict[tuple[object, ...], frozenset[str] | None] = {}

    async def route_run(
        self,
        snapshot: Snapshot | None,
        request: ExecuteRequest,
        principal: Principal,
        explaining: bool = False,
    ) -> Routing:
        """With what the code needs. That is not read if only a native rung may run it anyway."""
        policy = request.policy if "policy" in request.model_fields_set else None
        applies = policy or (snapshot and snapshot.policy) or principal.default_policy
        demands = Demands()
        if request.callbacks:
            demands.add("HostCallbacks", "it has callbacks")
        if explaining or NATIVE not in self._graph.policies().get(applies, ()):
            if snapshot:
                await self._read_snapshot(snapshot, demands)
            if len(request.code) <= _READ_ON_THE_LOOP and not request.files:
                read_demands(request, demands)
            else:
                async with self._reading:  # one thread, so that the loop has its share of the GIL
                    await asyncio.to_thread(read_demands, request, demands)
        return await self.route(
            principal, snapshot, policy, request.requires, request.rung, demands
        )

    async def route_warm_up(
        self, snapshot: Snapshot, policy: str | None, principal: Principal = ADMIN
    ) -> Routing:
        """Where to try a recipe out. A light rung could pass one that would fail on the others."""
        with suppress(Refusal):
            return await self.route(principal, snapshot, policy, [NATIVE])
        return await self.route(principal, snapshot, policy, ["FullLanguage"])

    async def route(
        self,
        principal: Principal,
        snapshot: Snapshot | None,
        policy: str | None,
        requires: Sequence[str] = (),
        pin: str | None = None,
        demands: Demands | None = None,
    ) -> Routing:
        """route.rq. Captured state is tied to the rung that holds it."""
        if snapshot and snapshot.recipe.captured and snapshot.live:
            if pin not in (None, *snapshot.live):
                detail = f"Branch point {snapshot.id} lives on {snapshot.live[0]}, and cannot move."
                raise Refusal("no_rung", detail, "Leave `rung` out.")
            pin = snapshot.live[0]
        inherited = snapshot.policy if snapshot else None
        policy, requires = self._combined(principal, inherited, policy, requires)
        found = (demands.capabilities, sorted(demands.modules)) if demands else ({}, ())
        while True:
            routing = self._graph.route(
                policy, requires, pin, self._allow_unconfined, *found, principal
            )
            if routing.chain:
                return routing
            require_policy(principal, policy)
            probes = (self._health.first_probe(rung.name, routing.needs) for rung in routing.meant)
            if not (probe := next(filter(None, probes), None)):
                raise self._no_rung(principal, routing, policy, requires, pin)
            await asyncio.shield(probe)

    def route_under(
        self,
        principal: Principal,
        inherited: str | None,
        policy: str | None,
        requires: Sequence[str],
        pin: str | None,
        shown: frozenset[str] = frozenset(),
    ) -> Routing:
        """As `route`, but it waits for no rung's first probe.

        What is alive on a rung serves on while that is set aside, on what it had `shown` before.
        """
        policy, requires = self._combined(principal, inherited, policy, requires)
        routing = self._graph.route(policy, requires, pin, self._allow_unconfined, asker=principal)
        if not routing.chain:
            require_policy(principal, policy)
            if not (pin and self._health.is_sick(pin) and routing.meant and routing.needs <= shown):
                raise self._no_rung(principal, routing, policy, requires, pin)
            routing.chain = [(pin, 0.0)]
        return routing

    def _combined(
        self,
        principal: Principal,
        inherited: str | None,
        policy: str | None,
        requires: Sequence[str],
    ) -> tuple[str, Sequence[str]]:
        """A request may add to what its snapshot's policy requires, but not take away."""
        if policy is None:
            return inherited or principal.default_policy, requires
        if inherited and policy != inherited:
            self._graph.route(inherited)  # refuses a policy that is no longer there
            require_policy(principal, inherited)
            requires = [*requires, *self._graph.policies()[inherited]]
        return policy, requires

    async def _read_snapshot(self, snapshot: Snapshot, demands: Demands) -> None:
        if snapshot.has_state:
            return demands.add(NATIVE, "its snapshot has setup code, files or captured state")
        tops = {module.partition(".")[0] for module in snapshot.provides}
        if libraries := sorted(tops - sys.stdlib_module_names):
            baked = await self._pure_python(snapshot, libraries)
            capability = "ThirdPartyLibraries" if baked is None else "PurePythonLibraries"
            demands.add(capability, f"its snapshot imports {', '.join(libraries[:5])}")
            demands.baked = baked or frozenset()

    async def _pure_python(self, snapshot: Snapshot, libraries: list[str]) -> frozenset[str] | None:
        """These with all that they depend on, or None if any of it is compiled."""
        interpreter = self._guests.interpreter
        layer = (await self._snapshots.blueprint(snapshot)).layer
        key = (layer, *libraries, *interpreter.stamp())
        if key not in self._baked:
            path = [*filter(None, [layer]), *interpreter.path]
            found = await asyncio.to_thread(lambda: [pure_python(each, path) for each in libraries])
            if len(self._baked) >= _MOST_REMEMBERED:
                self._baked.clear()
            names = frozenset(name for each in found for name in each or ())
            self._baked[key] = names if all(found) else None
        return self._baked[key]

    def _no_rung(
        self,
        principal: Principal,
        routing: Routing,
        policy: str,
        requires: Sequence[str],
        pin: str | None,
    ) -> Refusal:
        if missing := routing.missing:
            by_policy = set(missing) <= set(self._graph.policies()[policy])
            asker = f'policy "{policy}"' if by_policy else "the request"
            cause = f"No rung offers {' and '.join(missing)}, which {asker} requires."
        else:
            cause = f'No rung can serve this request under policy "{policy}".'
        detail = "\n".join([cause, *(f"{rung}: {reason}" for rung, reason in routing.rejected)])
        rejected = [{"rung": rung, "reason": reason} for rung, reason in routing.rejected]
        if any(self._health.is_sick(rung.name) for rung in routing.meant):
            fix = "Try again: it is probed until it works. The service's log has more."
            return Refusal("rung_sick", detail, fix, rejected=rejected)
        fixes = [f"{rung.name}: {rung.fix}" for rung in routing.meant if rung.fix] or [
            "Ask for less, choose another policy, or give a rung what it lacks in the ontology. "
            "An unconfined rung runs code only under --allow-unconfined."
        ]
        for other in self._graph.policies() if pin is None else ():
            chain = self._graph.route(other, requires, asker=principal).chain
            if chain and other != policy:
                names = ", ".join(rung for rung, _ in chain)
                fixes.append(f'Policy "{other}" has {names}, if what it promises is enough.')
        return Refusal("no_rung", detail, " ".join(fixes), rejected=rejected)
