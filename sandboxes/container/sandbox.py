"""The container rung and its probe."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic

from ..agent import facilities, trial
from ..agent.parent import AgentParent
from ..agent.sandbox import AGENT, AgentSandbox
from ..agent.warden_pool import SPARE
from ..forkable import WarmSpec
from ..host.interpreter import inspect
from ..jail import landlock
from ..processes.agents import HostJail
from ..protocol import (
    Blueprint,
    Check,
    Probe,
    RungSettings,
    SandboxFatalError,
    Unavailable,
    WarmFailed,
)
from ..registry import WarmParentRegistry
from . import images
from .containers import APPARMOR_PROFILE, RUNG, Containers
from .engine import ContainerEngine, socket_path
from .images import Image

_CAPABILITIES = AGENT | {"Confined", "ContainerIsolation"}
_FOR_A_JAIL = (
    "Use Linux 5.13 or later with user namespaces or Landlock, and Docker 20.10.18 or later."
)
_FOR_NAMESPACES = (
    f"Allow user namespaces. On a host with AppArmor, load deploy/apparmor/{APPARMOR_PROFILE}."
)


class ContainerSandbox(AgentSandbox):
    """Forks runs inside warm containers. The jail keeps apart the runs that share one."""

    name = RUNG
    shares_its_bases_age = True

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._engine = ContainerEngine()
        self._containers = Containers(self._engine, settings, registry)
        self._image: Image | None = None
        self._jail: HostJail | None = None
        self._why_no_namespaces = ""

    def glance(self) -> Probe:
        """Check for an engine's socket, without starting anything."""
        try:
            detail = f"a container engine is at {socket_path()}"
        except Unavailable as unavailable:
            return unavailable.as_probe()
        return Probe(True, _CAPABILITIES | facilities.FACILITIES | {"Branching"}, detail)

    async def probe(self) -> Probe:
        """Start a container, and find the strongest jail that holds a child in it."""
        if not (glance := self.glance()).available:
            return glance
        try:
            image = await self._find_image()
            jail, working = await self._strongest_jail(image)
        except Unavailable as unavailable:
            return unavailable.as_probe()
        self._image = image
        self._jail = jail
        self._may_branch = jail.lets_workspaces_branch
        self._fingerprint = f"{image.fingerprint} {jail}"
        self.own_modules = image.modules
        self.own_distributions = image.distributions
        self.own_release = image.release
        source = self.settings.container_image or "the host's interpreter"
        shown = _CAPABILITIES | {"Branching"} if self._may_branch else _CAPABILITIES
        detail = f"a container of {source}; inside it, {jail}"
        fix = "" if working == facilities.FACILITIES else facilities.FIX
        return Probe(True, shown | working, detail, fix, modules=image.modules)

    def checks(self) -> list[Check]:
        """Tell `doctor` if the jail in a container has had to do without namespaces."""
        if not self._jail or self._jail.namespaces or not self._why_no_namespaces:
            return []
        detail = f"Runs in a container get no namespaces ({self._why_no_namespaces})."
        return [Check("container_namespaces", "warn", detail, _FOR_NAMESPACES)]

    async def warm(self, spec: WarmSpec, base: AgentParent | None = None) -> AgentParent:
        """Warm a parent for `spec`, leaving out the imports that the image lacks."""
        parent = await super().warm(self.importable(spec), base)
        parent.spec = spec
        return parent

    async def warm_root(self, spec: WarmSpec) -> AgentParent:
        """Warm a parent in a new container."""
        if self._image is None or self._jail is None:
            raise SandboxFatalError("the container rung has not been probed")
        self.refuse_foreign_packages(spec)
        return await self._warm_in(self._image, self._jail, spec)

    async def sweep(self) -> list[str]:
        """Remove and name expired containers, if there is an engine."""
        return await self._containers.sweep() if self.glance().available else []

    async def close(self) -> None:
        """Wait for our containers to be removed, and disconnect from the engine."""
        await self._containers.close()
        self._engine.close()

    async def _find_image(self) -> Image:
        shown = [str(path) for path in self.settings.mounts]
        if name := self.settings.container_image:
            return await images.of_operator(self._engine, self._containers, name, shown)
        return await images.of_host(self._engine, inspect(self.settings.python), shown)

    async def _strongest_jail(self, image: Image) -> tuple[HostJail, frozenset[str]]:
        """Return the strongest jail that holds a child and what it gives, or raise Unavailable.

        Once a jail has worked, no other is tried, so that a passing fault cannot weaken it.
        """
        failure = Unavailable("this kernel has no Landlock", _FOR_A_JAIL)
        for jail in [self._jail] if self._jail else self._candidates():
            try:
                return jail, await self._try_jail(image, jail)
            except Unavailable as unavailable:
                failure = unavailable
                if jail.namespaces:
                    self._why_no_namespaces = str(failure)
        raise failure

    def _candidates(self) -> list[HostJail]:
        """Return the jails that the settings and the kernel leave to try, strongest first."""
        abi = 0
        if self.settings.jail != "namespaces":
            with suppress(OSError):
                abi = min(landlock.abi_version(), self.settings.landlock_abi or 1000)
        jails = [] if self.settings.jail == "landlock" else [HostJail(True, abi)]
        return [*jails, HostJail(False, abi)] if abi else jails

    async def _try_jail(self, image: Image, jail: HostJail) -> frozenset[str]:
        """Return what `jail` gives a child. Raises Unavailable if none runs, or one can leave."""
        spec = WarmSpec("probe", Blueprint("probe"))
        try:
            parent = await self._warm_in(image, jail, spec, spare=0)
            try:
                escapes = await trial.escapes(parent)
                working = await facilities.shown_by(parent, jail.namespaces)
            finally:
                parent.close("the probe is over")
        except Unavailable:
            raise
        except (SandboxFatalError, WarmFailed) as fault:
            raise Unavailable(f"in its container, {fault}", _FOR_A_JAIL) from None
        if escapes:
            raise Unavailable(f"a child could {escapes[0]}", _FOR_A_JAIL)
        return working

    async def _warm_in(
        self, image: Image, jail: HostJail, spec: WarmSpec, spare: int = SPARE
    ) -> AgentParent:
        """Start a container of `image`, and warm its first parent."""
        began = monotonic()
        first = await self._containers.start(image, jail, spec.snapshot.layer, spec.hash_seed)
        max_age_s = self.registry.max_age_s
        return await AgentParent.first(spec, first, self.settings.warming, max_age_s, spare, began)
