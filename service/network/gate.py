"""The service's side of the proxy: it judges each connection by the graph, and records it."""

import os
import time
from collections.abc import Callable
from typing import Literal

from cachetools import TTLCache

from ...kg import (
    ADMIN,
    Ancestry,
    Decision,
    Environment,
    Execution,
    Journal,
    KnowledgeGraph,
    Principal,
    Snapshot,
)
from ...kg.core.terms import minted
from ...sandboxes.egress.access import (
    Access,
    Grant,
    NetworkEvent,
    NetworkLimits,
    ProxyRefusal,
    Reached,
)
from ...sandboxes.egress.origins import Origin, split_url
from ...sandboxes.egress.proxy import Network, Proxy
from .. import audit
from ..settings import Settings
from .secrets import secret_of
from .traffic import Traffic

_ORIGINS_NAMED = 8
# Traffic that belongs to no run gets a record of its own, at most this often for each host.
_RECORD_AGAIN_S = 60


class NetworkGate:
    """Gives runs their network access, and is the proxy's `Gatekeeper`."""

    def __init__(self, settings: Settings, graph: KnowledgeGraph, journal: Journal) -> None:
        self._graph = graph
        self._journal = journal
        self._limits = NetworkLimits(
            settings.max_network_connections,
            settings.max_network_requests,
            settings.max_network_bytes,
            settings.network_idle_s,
        )
        self.proxy = Proxy(self)
        self.edit_listeners: list[Callable[[], None]] = [self.proxy.judge_again]
        self.listeners: list[Callable[[Access, NetworkEvent], None]] = []
        self._watching: dict[str, list[Traffic]] = {}
        self._unwatched = TTLCache[str, Traffic](4096, _RECORD_AGAIN_S)

    def network_for(
        self,
        owner: str,
        policy: str | None,
        snapshot_policy: str | None,
        kind: Literal["run", "workspace", "setup"],
        id: str,
    ) -> Network | None:
        """Return the network access of a principal's code, or None if its policy grants none.

        `owner` is the principal's key. With no policy of either kind, its default one applies.
        """
        destinations, policy = self._graph.destinations, policy or snapshot_policy
        if not destinations.by_policy or not (principal := self._principal(owner)):
            return None
        if (applies := policy or principal.default_policy) not in destinations.by_policy:
            return None
        granted = destinations.open_to(applies, snapshot_policy)
        names = tuple(each.name for each in granted if not each.is_wildcard)
        access = Access(
            principal.name, policy, kind, id, names, self._limits, owner, snapshot_policy
        )
        return Network(access, self.proxy)

    def network_for_setup(self, snapshot: Snapshot) -> Network | None:
        """Return the network access of setup code, while this snapshot is being warmed.

        It is that of the snapshot's policy, or else of its owner's default one. A shared snapshot
        needs a policy, since anyone may add packages on top of one that has none.
        """
        owner = snapshot.owner or ADMIN.key
        if owner == ADMIN.key and not snapshot.policy:
            return None
        return self.network_for(owner, None, snapshot.policy, "setup", snapshot.id)

    def after_edit(self) -> None:
        """Have every proxy judge its open connections again."""
        for judge_again in self.edit_listeners:
            judge_again()

    def watch(self, id: str, traffic: Traffic) -> None:
        """Add the events of a run or a workspace to `traffic`, until `stop_watching`."""
        self._watching.setdefault(id, []).append(traffic)
        self._unwatched.pop(id, None)

    def stop_watching(self, id: str, traffic: Traffic) -> None:
        """Undo `watch`."""
        self._watching[id].remove(traffic)
        if not self._watching[id]:
            del self._watching[id]

    def copy_traffic(self, execution: Execution, traffic: Traffic) -> None:
        """Copy what a run has reached and been refused into its record."""
        iris = self._graph.ontology.destinations
        execution.reached = {
            name: iris.get(name) or minted("destination", name).value for name in traffic.reached
        }
        execution.refused = list(dict.fromkeys(each.host for each in traffic.refused if each.host))

    async def judge(self, access: Access, target: Origin | str) -> Grant:
        """Return the grant that may_reach.rq gives, or raise the refusal for the guest."""
        asked = {"name": target} if isinstance(target, str) else {"origin": str(target)}
        principal = self._principal(access.owner)
        if not principal or (access.kind != "setup" and "Execute" not in principal.may):
            raise ProxyRefusal(403, f'Principal "{access.principal}" may no longer run code.')
        policy, destinations = self._policy(access), self._graph.destinations
        if not (found := destinations.granting(policy, principal, access.snapshot_policy, **asked)):
            raise ProxyRefusal(403, self._why_not(principal, access, target))
        connect_to = Origin.of("http", found.connect_to) if found.connect_to else None
        if isinstance(target, Origin):
            return Grant(found.name, target, connect_to)
        try:
            secret = secret_of(found.name, found.secret) if found.secret else b""
        except LookupError as fault:
            raise ProxyRefusal(403, f"{fault} Only the operator can mend that.") from None
        return Grant(found.name, split_url(found.origin)[0], connect_to, found.header, secret)

    async def note(self, access: Access, event: NetworkEvent) -> None:
        """Record an event. A run that has ended may reach nothing more."""
        if watching := self._watching.get(access.id):
            for traffic in watching:
                traffic.add(event)
        elif access.kind != "run":
            if self._unwatched.setdefault(access.id, Traffic()).add(event):
                self._record_alone(access, event)
        elif isinstance(event, Reached):
            raise ProxyRefusal(403, "The run has ended.")
        for listener in self.listeners:
            listener(access, event)

    def _principal(self, key: str) -> Principal | None:
        """Return the principal that has this key now, unless it has been removed."""
        return ADMIN if key == ADMIN.key else self._graph.owners.get(key)

    def _policy(self, access: Access) -> str:
        """Return the name of the policy that applies now. A removed principal has no default."""
        found = self._principal(access.owner)
        return access.policy or (found.default_policy if found else "")

    def _why_not(self, principal: Principal, access: Access, target: Origin | str) -> str:
        """Return a refusal's reason, with what the guest could reach instead."""
        policy = self._policy(access)
        if principal.policies and policy not in principal.policies:
            return f'Principal "{principal.name}" may no longer use policy "{policy}".'
        granted = self._graph.destinations.open_to(policy, access.snapshot_policy)
        origins = list(dict.fromkeys(each.origin for each in granted))
        if len(origins) > _ORIGINS_NAMED:
            origins[_ORIGINS_NAMED:] = [f"and {len(origins) - _ORIGINS_NAMED} more"]
        allowed = ", ".join(origins) or "nothing"
        what = f'A destination named "{target}"' if isinstance(target, str) else target
        rule = f'policy "{policy}"'
        if access.snapshot_policy not in (None, policy):
            rule += f' on a snapshot that has policy "{access.snapshot_policy}"'
        return (
            f"{what} is not allowed by {rule}, which may reach {allowed}. "
            "Retrying will not help: ask the operator to add it to :mayReach."
        )

    def _record_alone(self, access: Access, event: NetworkEvent) -> None:
        """Record an event of setup code, or of a workspace between calls, as an execution."""
        ontology = self._graph.ontology
        principal, policy = access.principal, self._policy(access)
        decision = Decision(
            principal,
            ontology.principals.get(principal) or minted("principal", principal).value,
            policy,
            ontology.policies.get(policy) or minted("policy", policy).value,
            rung="",
            rung_iri="",
        )
        is_setup = access.kind == "setup"
        now = time.time()
        execution = Execution(
            os.urandom(12).hex(),
            now,
            Environment(()),
            Ancestry(access.id if is_setup else ""),
            decision,
            labels={},
            workspace=None if is_setup else access.id,
            status="setup" if is_setup else "background",
            ended_at=now,
        )
        traffic = Traffic()
        traffic.add(event)
        self.copy_traffic(execution, traffic)
        self._journal.ended(execution)
        audit.record(
            "network",
            execution=execution.id,
            principal=principal,
            **{"snapshot" if is_setup else "workspace": access.id},
            reached=traffic.reached,
            refused=execution.refused,
        )
