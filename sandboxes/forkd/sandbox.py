"""The Firecracker rung, and its probe, which finds the strongest jail that the guests allow."""

from __future__ import annotations

import re

from ..machines.guest import MachineJail
from ..machines.machine import Machine
from ..machines.sandbox import ALL_CAPABILITIES, EMPTY, MachineSandbox
from ..protocol import NotStarted, Probe, RungSettings, SandboxFatalError, Unavailable, WarmFailed
from ..registry import WarmParentRegistry
from .controller import Controller, ControllerError
from .fleet import Fleet
from .machine import ForkdMachine

_OLDEST = [0, 5, 1]
_FOR_A_JAIL = "Give forkd's guests a kernel with seccomp, and user namespaces or Landlock."
_FOR_A_KERNEL = "Point FORKD_URL at a real controller, on a host with KVM."


class FirecrackerSandbox(MachineSandbox):
    """Runs each job in a Firecracker microVM that a forkd controller forks from a snapshot."""

    name = "firecracker"
    probe_s = 600
    memory_setting = "forkd's --mem-size-mib"

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._fleet: Fleet | None = None
        self._is_jailed = False
        self._free_tmp_mb = 0
        try:
            places = [each / "forkd" for each in settings.journals or [settings.scratch]]
            self._fleet = Fleet(Controller(), places, registry.max_age_s)
            self._glance = Probe(True, ALL_CAPABILITIES, f"forkd at {self._fleet.controller.url}")
        except Unavailable as unavailable:
            self._glance = unavailable.as_probe()

    def glance(self) -> Probe:
        """Report whether the FORKD_* variables name a controller, without contacting it."""
        return self._glance

    async def probe(self) -> Probe:
        """Check the controller, and report what a child in a restored machine shows."""
        if self._fleet is None:
            return self._glance
        try:
            version = await self._check_controller(self._fleet.controller)
            shown = await self._choose_jail()
        except Unavailable as unavailable:
            return unavailable.as_probe()
        except (SandboxFatalError, WarmFailed) as fault:
            return Probe(False, detail=str(fault), fix="Read the controller's log.")
        room = f"{self._memory_mb} MiB of memory, {self._free_tmp_mb} MiB for packages"
        detail = f"forkd {version}; in its guests, {room}, {self._jail}"
        fixes = []
        # Firecracker runs on nothing but KVM.
        if "SeparateKernel" in shown:
            shown.add("HardwareIsolation")
        else:
            detail += ", on this host's own kernel"
            fixes.append(_FOR_A_KERNEL)
        if "Confined" not in shown:
            fixes.append(_FOR_A_JAIL)
        return Probe(True, frozenset(shown), detail, " ".join(fixes), self.own_modules)

    async def boot(self) -> Machine:
        """Spawn a sandbox from the operator's snapshot, FORKD_SNAPSHOT_TAG."""
        assert self._fleet
        id = await self._fleet.spawn(self._fleet.controller.tag)
        return ForkdMachine(self._fleet, id, has_agent=False)

    async def sweep(self) -> list[str]:
        """Delete and name the sandboxes and snapshots that were left on the controller."""
        return await self._fleet.sweep() if self._fleet else []

    async def close(self) -> None:
        """Delete all that this service has on the controller."""
        if self._fleet:
            await self._fleet.close()

    async def _check_controller(self, controller: Controller) -> str:
        """Check the token, the API and the snapshot, and return forkd's version.

        It asks /version, since /healthz takes any token, and /info, since a list may leave a tag
        out.
        """
        reply = await controller.ask("GET", "/version")
        if not isinstance(reply, dict) or reply.get("api") != "v1":
            raise Unavailable("what answers at FORKD_URL has no forkd API v1", "Correct FORKD_URL.")
        if [int(n) for n in re.findall(r"\d{1,9}", str(reply.get("version")))] < _OLDEST:
            detail = "this forkd's guests do not get fresh randomness as they are restored"
            raise Unavailable(detail, "Upgrade the controller, and its guests' kernel, to 0.5.1.")
        try:
            await controller.ask("GET", f"/v1/snapshots/{controller.tag}/info")
        except ControllerError as refusal:
            if refusal.status != 404:
                raise
            fix = "Correct FORKD_SNAPSHOT_TAG."
            raise Unavailable(f"forkd has no snapshot {controller.tag}", fix) from None
        return str(reply.get("version"))[:50]

    async def _choose_jail(self) -> set[str]:
        """Settle on the strongest jail that works, and return the capabilities shown in it.

        Once a jail has worked, no other is tried, so that a passing fault cannot weaken it.
        """
        if self._is_jailed:
            return await self._probe_restored_guest()
        guest = await self.start_guest(self.boot)
        async with guest.closing_on_failure():
            facts = await guest.tunnel.ask({"op": "facts"})
        guest.close("it has been looked at")
        assert self._fleet
        self.own_modules = frozenset(facts["modules"])
        self._free_tmp_mb = facts["free_tmp_mb"]
        stems = (str(each).removesuffix(".dist-info").partition("-") for each in facts["installed"])
        self.own_distributions = frozenset((name, version) for name, _, version in stems)
        self.own_release = facts["release"]
        self._fingerprint = f"{self._fleet.controller.tag} {facts['release']} {facts['installed']}"
        choice = self.settings.jail
        landlock = bool(facts["landlock"]) and choice != "namespaces"
        jails = []
        if choice in ("auto", "namespaces"):
            jails.append(MachineJail(namespaces=True, landlock=landlock))
        if landlock and choice != "none":
            jails.append(MachineJail(namespaces=False, landlock=True))
        for jail in jails:
            self._jail = jail
            try:
                shown = await self._probe_restored_guest()
            except (NotStarted, WarmFailed) as fault:
                if isinstance(fault, Unavailable):
                    raise
                continue
            self._is_jailed = True
            return shown
        self._jail = MachineJail(namespaces=False, landlock=False)
        return await self._probe_restored_guest()

    async def _probe_restored_guest(self) -> set[str]:
        """Save an empty machine, restore it, and return the capabilities that it shows."""
        spec = self.warm_spec(EMPTY)
        template = await self.make_template(spec, None)
        try:
            return await self.probe_guest(await self.restore(spec, template))
        finally:
            template.release()
