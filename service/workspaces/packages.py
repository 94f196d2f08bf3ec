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
        self._layers, self._snapshots = layers, snapshots

    async def add(self, workspace: Workspace, resident: Resident, packages: Sequence[str]) -> None:
        """Install what a workspace lacks of these packages.

        A version that it has imported is never changed.
        """
        self._layers.check_allowed(packages)
        held = workspace.holds | workspace.added
        if all(_is_met(requirement, held) for requirement in packages):
            return
        new = await self._lacking(packages, held)
        if not new:
            return
        self._snapshots.refuse_banned(new)
        directory = await self._layers.directory(new)
        for name, version in new:
            if name in held:
                modules = await self._layers.modules_of(name, new)
                if await resident.imported(sorted(modules)):
                    raise Refusal(
                        "version_conflict",
                        f"The workspace has imported {name} {held[name]}, and these packages "
                        f"need {version}.",
                        "Open a new workspace with them in `packages`.",
                    )
        await resident.add_layer(os.fspath(directory))
        workspace.added |= new
        workspace.environment = with_added(workspace.environment, new)

    async def _lacking(self, packages: Sequence[str], held: Mapping[str, str]) -> Pins:
        """Return the versions to add.

        A resolver takes the newest of everything, so it is asked again to keep what is there.
        """
        pins = await self._layers.resolve(packages)
        unmet = {name_of(each) for each in packages if not _is_met(each, held)}
        kept = [f"{n}=={held[n]}" for n, v in pins if n not in unmet and held.get(n, v) != v]
        if kept:
            with suppress(Refusal):
                pins = await self._layers.resolve([*packages, *kept])
        return tuple((name, version) for name, version in pins if held.get(name) != version)


def _is_met(text: str, held: Mapping[str, str]) -> bool:
    """Return whether the versions held already meet a requirement."""
    requirement, version = Requirement(text), held.get(name_of(text))
    if version is None or requirement.extras:
        return False
    return requirement.specifier.contains(version, prereleases=True)
