"""Asks the graph which rungs may run something, or raises the refusal that says why none may."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from cachetools import LRUCache

from ...kg import ADMIN, KnowledgeGraph, Principal, Routing, Snapshot
from ...sandboxes.host.pure_python import pure_python
from ..access.permissions import require_policy
from ..rungs.health import Health
from ..rungs.interpreter import GuestPython
from ..schema.refusals import Refusal
from ..schema.requests import PYTHON, ExecuteRequest
from ..snapshots.manager import Snapshots
from .requirements import NATIVE_RUNTIME, Requirements, installed_rung_classes, read_requirements

_LONGEST_READ_ON_THE_LOOP = 500  # characters of code


class Router:
    """Turns a request into the values of route.rq, and an empty answer into a refusal."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        health: Health,
        snapshots: Snapshots,
        guests: GuestPython,
        allow_unconfined: bool,
    ) -> None:
        self._graph = graph
        self._health = health
        self._snapshots = snapshots
        self._guests = guests
        self._allow_unconfined = allow_unconfined
        self._reading = asyncio.Lock()
        self._rung_classes = installed_rung_classes()
        self._pure = LRUCache[tuple[object, ...], frozenset[str] | None](1000)

    async def route_run(
        self, snapshot: Snapshot | None, request: ExecuteRequest, principal: Principal
    ) -> Routing:
        """Route a run or a plan, by its policy and by what its snapshot and code need."""
        policy = request.policy if "policy" in request.model_fields_set else None
        found = Requirements()
        if request.callbacks:
            found.add("HostCallbacks", "it has callbacks")
        applies = policy or (snapshot and snapshot.policy) or principal.default_policy
        if request.language != PYTHON:
            found.add(NATIVE_RUNTIME, "it is not in Python")
        elif (rules := self._graph.routes.code_rules(applies)) is not None:
            if snapshot:
                await self._read_snapshot(snapshot, found)
            declared = self._graph.ontology.rungs
            rungs = [rung for name, rung in self._rung_classes.items() if name in declared]
            if len(request.code) <= _LONGEST_READ_ON_THE_LOOP and not request.files:
                read_requirements(request, rules, rungs, found)
            else:
                async with self._reading:  # one thread, so that the loop has its share of the GIL
                    await asyncio.to_thread(read_requirements, request, rules, rungs, found)
        return await self.route(principal, snapshot, policy, request.requires, request.rung, found)

    async def route_warm_up(
        self, snapshot: Snapshot, policy: str | None, principal: Principal = ADMIN
    ) -> Routing:
        """Route a snapshot's trial warm-up, natively if it can be.

        A light rung could pass a recipe that would fail on the others.
        """
        with suppress(Refusal):
            return await self.route(principal, snapshot, policy, [NATIVE_RUNTIME])
        return await self.route(principal, snapshot, policy, ["FullLanguage"])

    async def route(
        self,
        principal: Principal,
        snapshot: Snapshot | None,
        policy: str | None,
        requires: Sequence[str] = (),
        pin: str | None = None,
        found: Requirements | None = None,
    ) -> Routing:
        """Ask route.rq, waiting for the first probe of a rung that might serve.

        A branch point is pinned to the rung that holds its state.
        """
        if snapshot and snapshot.recipe.captured and snapshot.live:
            if pin not in (None, *snapshot.live):
                detail = f"Branch point {snapshot.id} lives on {snapshot.live[0]}, and cannot move."
                raise Refusal("no_rung", detail, "Leave `rung` out.")
            pin = snapshot.live[0]
        inherited = snapshot.policy if snapshot else None
        policy, requires = self._combined(principal, inherited, policy, requires)
        found = found or Requirements()
        ask = partial(
            self._graph.routes.route,
            policy,
            requires,
            pin,
            self._allow_unconfined,
            found=found.capabilities,
            modules=sorted(found.modules),
            asker=principal,
        )
        # It asks again after a rung's first probe, and each rung has only one.
        while not (routing := ask()).chain:
            require_policy(principal, policy)
            rungs = routing.capable_if_probed
            probes = (self._health.first_probe(rung.name, routing.needs) for rung in rungs)
            if not (probe := next(filter(None, probes), None)):
                raise self._no_rung(principal, routing, policy, requires, pin)
            await asyncio.shield(probe)
        return routing

    def route_under(
        self,
        principal: Principal,
        inherited: str | None,
        policy: str | None,
        requires: Sequence[str],
        pin: str | None,
        shown: frozenset[str] = frozenset(),
    ) -> Routing:
        """Route as `route` does, but wait for no probe. `inherited` is the snapshot's policy.

        A workspace serves on while its rung is set aside, on what that had `shown` before.
        """
        policy, requires = self._combined(principal, inherited, policy, requires)
        is_set_aside = pin is not None and self._health.is_set_aside(pin)
        routing = self._graph.routes.route(
            policy,
            requires,
            pin,
            self._allow_unconfined,
            asker=principal,
            shown_before=shown if is_set_aside else None,
        )
        if not routing.chain:
            require_policy(principal, policy)
            raise self._no_rung(principal, routing, policy, requires, pin)
        return routing

    def _combined(
        self,
        principal: Principal,
        inherited: str | None,
        policy: str | None,
        requires: Sequence[str],
    ) -> tuple[str, Sequence[str]]:
        """Return the policy that applies and the capabilities required besides.

        A request may add to what its snapshot's policy requires, but not take away.
        """
        if policy is None:
            return inherited or principal.default_policy, requires
        if inherited and policy != inherited:
            self._graph.routes.route(inherited)  # refuses a policy that is no longer there
            require_policy(principal, inherited)
            requires = [*requires, *self._graph.routes.policies()[inherited]]
        return policy, requires

    async def _read_snapshot(self, snapshot: Snapshot, found: Requirements) -> None:
        """Add what a named snapshot needs of a rung to `found`."""
        if snapshot.has_state:
            return found.add(NATIVE_RUNTIME, "its snapshot has setup code, files or captured state")
        tops = {module.partition(".")[0] for module in snapshot.provides}
        if libraries := sorted(tops - sys.stdlib_module_names):
            pure = await self._pure_python(snapshot, libraries)
            capability = "ThirdPartyLibraries" if pure is None else "PurePythonLibraries"
            found.add(capability, f"its snapshot imports {', '.join(libraries[:5])}")
            found.preloaded = pure or frozenset()

    async def _pure_python(self, snapshot: Snapshot, libraries: list[str]) -> frozenset[str] | None:
        """Return the libraries with all that they depend on, or None if any is compiled."""
        interpreter = self._guests.interpreter
        layer = (await self._snapshots.blueprint(snapshot)).layer
        key = (layer, *libraries, *interpreter.stamp())
        if key not in self._pure:
            path = [layer, *interpreter.path] if layer else list(interpreter.path)
            found = await asyncio.to_thread(lambda: [pure_python(each, path) for each in libraries])
            names = frozenset(name for each in found for name in each or ())
            self._pure[key] = names if all(found) else None
        return self._pure[key]

    def _no_rung(
        self,
        principal: Principal,
        routing: Routing,
        policy: str,
        requires: Sequence[str],
        pin: str | None,
    ) -> Refusal:
        """Build the refusal for an empty route, with each rung's reason and what to try."""
        if missing := routing.missing:
            by_policy = set(missing) <= set(self._graph.routes.policies()[policy])
            asker = f'policy "{policy}"' if by_policy else "the request"
            cause = f"No rung offers {' and '.join(missing)}, which {asker} requires."
        else:
            cause = f'No rung can serve this request under policy "{policy}".'
        detail = "\n".join([cause, *(f"{rung}: {reason}" for rung, reason in routing.rejected)])
        rejected = [{"rung": rung, "reason": reason} for rung, reason in routing.rejected]
        if any(self._health.is_set_aside(rung.name) for rung in routing.capable_if_probed):
            fix = "Try again: it is probed until it works. The service's log has more."
            return Refusal("rung_sick", detail, fix, rejected=rejected)
        fixes = [f"{rung.name}: {rung.fix}" for rung in routing.capable_if_probed if rung.fix] or [
            "Ask for less, choose another policy, or give a rung what it lacks in the ontology. "
            "An unconfined rung runs code only under --allow-unconfined."
        ]
        for other in self._graph.routes.policies() if pin is None else ():
            chain = self._graph.routes.route(other, requires, asker=principal).chain
            if chain and other != policy:
                names = ", ".join(rung for rung, _ in chain)
                fixes.append(f'Policy "{other}" has {names}, if what it promises is enough.')
        return Refusal("no_rung", detail, " ".join(fixes), rejected=rejected)
