"""The rung, and its probe: find the strongest jail that the guest allows, in a branch of it."""

from __future__ import annotations

import re

from ..machines.guest import Jail
from ..machines.machine import Machine
from ..machines.sandbox import EMPTY, MOST, MachineSandbox
from ..protocol import NotStarted, Probe, RungSettings, SandboxFatalError, Unavailable, WarmFailed
from ..registry import WarmParentRegistry
from .controller import Controller, Refused
from .fleet import Fleet
from .machine import ForkdMachine

_OLDEST = [0, 5, 1]
_FOR_A_JAIL = "Give forkd's guests a kernel with seccomp, and user namespaces or Landlock."
_FOR_A_KERNEL = "Point FORKD_URL at a real controller, on a host with KVM."


class FirecrackerSandbox(MachineSandbox):
    name = "firecracker"
    probe_s = 600

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._fleet: Fleet | None = None
        self._is_jailed = False
        try:
            places = [each / "forkd" for each in settings.journals or [settings.scratch]]
            self._fleet = Fleet(Controller(), places, registry.max_age_s)
            self._glance = Probe(True, MOST, f"forkd at {self._fleet.controller.url}")
        except Unavailable as hindrance:
            self._glance = hindrance.as_probe()

    def glance(self) -> Probe:
        return self._glance

    async def probe(self) -> Probe:
        if self._fleet is None:
            return self._glance
        try:
            version = await self._meet(self._fleet.controller)
            shown = await self._show()
        except Unavailable as hindrance:
            return hindrance.as_probe()
        except (SandboxFatalError, WarmFailed) as fault:
            return Probe(False, detail=str(fault), fix="Read the controller's log.")
        detail, fixes = f"forkd {version}; in its guests, {self._jail}", []
        # Firecracker runs on nothing but KVM.
        if "SeparateKernel" in shown:
            shown.add("HardwareIsolation")
        else:
            detail, fixes = f"{detail}, on this host's own kernel", [_FOR_A_KERNEL]
        fixes += [_FOR_A_JAIL] * ("Confined" not in shown)
        return Probe(True, frozenset(shown), detail, " ".join(fixes), self.own_modules)

    async def boot(self) -> Machine:
        assert self._fleet
        id = await self._fleet.spawn(self._fleet.controller.tag)
        return ForkdMachine(self._fleet, id, False, self.registry.max_age_s)

    async def sweep(self) -> list[str]:
        return await self._fleet.sweep() if self._fleet else []

    async def close(self) -> None:
        if self._fleet:
            await self._fleet.close()

    async def _meet(self, controller: Controller) -> str:
        """/version, since /healthz takes any token; and /info, since a list may leave a tag out."""
        said = await controller.ask("GET", "/version")
        if not isinstance(said, dict) or said.get("api") != "v1":
            raise Unavailable("what answers at FORKD_URL has no forkd API v1", "Correct FORKD_URL.")
        if [int(n) for n in re.findall(r"\d{1,9}", str(said.get("version")))] < _OLDEST:
            detail = "this forkd's guests do not get fresh randomness as they are restored"
            raise Unavailable(detail, "Upgrade the controller, and its guests' kernel, to 0.5.1.")
        try:
            await controller.ask("GET", f"/v1/snapshots/{controller.tag}/info")
        except Refused as refusal:
            if refusal.status != 404:
                raise
            fix = "Correct FORKD_SNAPSHOT_TAG."
            raise Unavailable(f"forkd has no snapshot {controller.tag}", fix) from None
        return str(said.get("version"))[:50]

    async def _show(self) -> set[str]:
        """Once a jail has worked it is that or nothing: a fault must not leave a weaker one."""
        if self._is_jailed:
            return await self._show_in_a_branch()
        guest = await self.connected(self.boot)
        async with guest.closing_on_failure():
            facts = await guest.tunnel.ask({"op": "facts"})
        guest.close("it has been looked at")
        assert self._fleet
        self.own_modules, self.own_release = frozenset(facts["modules"]), facts["release"]
        self._fingerprint = f"{self._fleet.controller.tag} {facts['release']} {facts['installed']}"
        choice = self.settings.jail
        landlock = bool(facts["landlock"]) and choice != "namespaces"
        jails = [Jail(True, landlock)] * (choice in ("auto", "namespaces"))
        jails += [Jail(False, True)] * (landlock and choice != "none")
        for self._jail in jails:
            try:
                shown = await self._show_in_a_branch()
            except (NotStarted, WarmFailed) as fault:
                if isinstance(fault, Unavailable):
                    raise
                continue
            self._is_jailed = True
            return shown
        self._jail = Jail(False, False)
        return await self._show_in_a_branch()

    async def _show_in_a_branch(self) -> set[str]:
        template = await self.template(spec := self.warm_spec(EMPTY), None)
        try:
            return await self.examine(await self.child_of(spec, template))
        finally:
            template.release()
