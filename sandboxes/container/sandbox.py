"""The container rung and its probe."""

from __future__ import annotations

from time import monotonic

from ..agent import trial
from ..agent.parent import AgentParent
from ..agent.sandbox import AGENT, AgentSandbox
from ..forkable import WarmSpec
from ..host.interpreter import inspect
from ..jail import landlock
from ..protocol import (
    Blueprint,
    Probe,
    RungSettings,
    SandboxFatalError,
    Unavailable,
    WarmFailed,
)
from ..registry import WarmParentRegistry
from . import images
from .containers import RUNG, Containers
from .engine import ContainerEngine, socket_path
from .images import Image

# Not Branching, for which the jail needs namespaces that such a container may not make.
_CAPABILITIES = AGENT | {"Confined", "ContainerIsolation"}
_NEEDS_LANDLOCK = "Use Linux 5.13 or later with Landlock on, and Docker 20.10.18 or later."


class ContainerSandbox(AgentSandbox):
    """Forks runs inside warm containers. Landlock and seccomp keep apart runs that share one."""

    name = RUNG
    shares_its_bases_age = True

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._engine = ContainerEngine()
        self._containers = Containers(self._engine, settings, registry)
        self._image: Image | None = None

    def glance(self) -> Probe:
        """Check for Landlock and an engine's socket, without starting anything."""
        try:
            self._landlock_abi()
            return Probe(True, _CAPABILITIES, f"a container engine is at {socket_path()}")
        except Unavailable as unavailable:
            return unavailable.as_probe()

    async def probe(self) -> Probe:
        """Start a container, and check that a child in it cannot leave its jail."""
        if not (glance := self.glance()).available:
            return glance
        try:
            image = await self._find_image()
            parent = await self._warm_in(image, WarmSpec("probe", Blueprint("probe")), spare=0)
            try:
                escapes = await trial.escapes(parent)
            finally:
                parent.close("the probe is over")
        except Unavailable as unavailable:
            return unavailable.as_probe()
        except (SandboxFatalError, WarmFailed) as fault:
            return Probe(False, detail=f"in its container, {fault}", fix=_NEEDS_LANDLOCK)
        if escapes:
            return Probe(False, detail=f"a child could {escapes[0]}", fix=_NEEDS_LANDLOCK)
        self._image = image
        self._fingerprint = image.fingerprint
        self.own_modules = image.modules
        self.own_release = image.release
        source = self.settings.container_image or "the host's interpreter"
        detail = f"a container of {source}; inside it, Landlock {self._landlock_abi()} and seccomp"
        return Probe(True, _CAPABILITIES, detail, modules=image.modules)

    async def warm(self, spec: WarmSpec, base: AgentParent | None = None) -> AgentParent:
        """Warm a parent for `spec`, leaving out the imports that the image lacks."""
        parent = await super().warm(self.importable(spec), base)
        parent.spec = spec
        return parent

    async def warm_root(self, spec: WarmSpec) -> AgentParent:
        """Warm a parent in a new container."""
        if self._image is None:
            raise SandboxFatalError("the container rung has not been probed")
        self.refuse_foreign_packages(spec)
        return await self._warm_in(self._image, spec)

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

    async def _warm_in(self, image: Image, spec: WarmSpec, **options: int) -> AgentParent:
        """Start a container of `image`, and warm its first parent."""
        began = monotonic()
        abi = self._landlock_abi()
        first = await self._containers.start(image, abi, spec.snapshot.layer, spec.hash_seed)
        max_age_s = self.registry.max_age_s
        parent = await AgentParent.first(spec, first, self.settings.warming, max_age_s, **options)
        parent.container_started_at = began
        return parent

    def _landlock_abi(self) -> int:
        """Return the Landlock version to use. Raises Unavailable if the kernel has none."""
        try:
            return min(landlock.abi_version(), self.settings.landlock_abi or 1000)
        except OSError:
            detail = "this kernel has no Landlock, which keeps runs in one container apart"
            raise Unavailable(detail, _NEEDS_LANDLOCK) from None
