"""Adding packages to a workspace that is already running."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from packaging.requirements import Requirement

from ...sandboxes.workspaces import Resident
from ..execution.environments import with_added
from ..schema.refusals import Refusal
from ..snapshots.installer import Pins
from ..snapshots.layers import Layers, name_of
from ..snapshots.manager import Snapshots
from .workspace import Workspace


class PackageAdder:
    """Installs a call's `packages` into its workspace."""

    def __init__(self, layers: Layers, snapshots: Snapshots) -> None:
        self.layers, self._snapshots = layers, snapshots

    async def add(self, workspace: Workspace, resident: Resident, packages: Sequence[str]) -> None:
        """Install what a workspace lacks of these packages.

        A version that it has imported is never changed.
        """
        held = workspace.holds | workspace.added
        if not (new := await self.lacking(packages, held)):
            return
        directory = await self.directory(new)
        for name, version in new:
            if name in held:
                modules = await self.layers.modules_of(name, new)
                if await resident.imported(sorted(modules)):
                    raise Refusal(
                        "version_conflict",
                        f"The workspace has imported {name} {held[name]}, and these packages "
                        f"need {version}.",
                        "Open a new workspace with them in `packages`.",
                    )
        await resident.add_layer(os.fspath(directory))
        workspace.add_distributions(new)
        workspace.environment = with_added(workspace.environment, new)

    async def lacking(
        self,
        packages: Sequence[str],
        held: Mapping[str, str],
        upgrade: bool = False,
        alone: bool = False,
    ) -> Pins:
        """Return the versions to add to those `held`, or refuse what the operator does not allow.

        With `upgrade` the packages named are the newest. With `alone` they lack their dependencies.
        """
        self.layers.check_allowed(packages)
        unmet = {name_of(each) for each in packages if upgrade or not _is_met(each, held)}
        if not unmet:
            return ()
        # An upgrade is not stored, or it would change what `packages` gives everyone else.
        resolve = self.layers.resolver.resolve if upgrade else self.layers.resolve
        pins = await resolve(packages)
        # A resolver takes the newest of everything, so it is asked again to keep what is there.
        kept = [f"{n}=={held[n]}" for n, v in pins if n not in unmet and held.get(n, v) != v]
        if kept:
            with suppress(Refusal):
                pins = await resolve([*packages, *kept])
        return tuple((n, v) for n, v in pins if held.get(n) != v and (n in unmet or not alone))

    async def directory(self, pins: Pins) -> str:
        """Return the layer with these versions, unless one is banned before or while it is made."""
        self._snapshots.refuse_banned(pins)
        directory = await self.layers.directory(pins)
        self._snapshots.refuse_banned(pins)
        return directory

    def refuse_banned(self, pins: Pins) -> None:
        """Refuse if one of these versions, which come from a workspace's own files, is banned."""
        self._snapshots.refuse_banned(pins, "Install another version.")


def _is_met(text: str, held: Mapping[str, str]) -> bool:
    """Return whether the versions held already meet a requirement."""
    requirement, version = Requirement(text), held.get(name_of(text))
    if version is None or requirement.extras:
        return False
    return requirement.specifier.contains(version, prereleases=True)
