"""Turns what a caller asks of a snapshot into a parent and a recipe, with its packages resolved."""

from collections.abc import Sequence
from dataclasses import replace

from ...kg import KnowledgeGraph, Recipe, Snapshot
from ..rungs.protocol import Rung
from ..schema.refusals import Refusal
from .installer import Pins
from .layers import Layers, name_of
from .manager import Snapshots


class Recipes:
    """Resolves a recipe's packages, and decides under which parent it belongs."""

    def __init__(self, graph: KnowledgeGraph, layers: Layers, snapshots: Snapshots) -> None:
        self._graph, self._layers, self._snapshots = graph, layers, snapshots

    def requirements(self, parent: Snapshot, packages: Sequence[str]) -> list[str]:
        """Return the requirements of the parent's lineage, then `packages`.

        A later requirement for a package replaces an earlier one.
        """
        self._layers.check_allowed(packages)
        by_name: dict[str, list[str]] = {}
        steps = [each.recipe.packages for each in reversed(self._chain(parent))]
        for step in (*steps, packages):
            for name in map(name_of, step):
                by_name[name] = [each for each in step if name_of(each) == name]
        return [requirement for group in by_name.values() for requirement in group]

    def known(self, parent: Snapshot, recipe: Recipe) -> tuple[Snapshot, Recipe] | None:
        """Return what `complete` would, or None if that needs the package index."""
        if not recipe.packages:
            return parent, recipe
        pins = self._layers.already_resolved(self.requirements(parent, recipe.packages))
        if pins is None or self._graph.tree.ban_on(pins):
            return None
        return self._placed(parent, recipe, pins)

    async def complete(
        self, rung: Rung, parent: Snapshot, recipe: Recipe
    ) -> tuple[Snapshot, Recipe]:
        """Return the parent and the resolved recipe from which to make a snapshot."""
        if not (placed := self.known(parent, recipe)):
            # If the kept answer has since been banned, a newer version may not be.
            requirements = self.requirements(parent, recipe.packages)
            pins = await self._layers.resolve(requirements, afresh=True)
            self._snapshots.refuse_banned(pins)
            placed = self._placed(parent, recipe, pins)
        if not parent.pure:
            await self._refuse_conflict(rung, parent, placed[1].resolved)
        return placed

    def _placed(self, parent: Snapshot, recipe: Recipe, pins: Pins) -> tuple[Snapshot, Recipe]:
        """Return the parent and recipe for these versions.

        If they change a version, the snapshot starts from the root and repeats the parent's
        imports.
        """
        recipe = replace(recipe, resolved=pins).canonical()
        if parent.parent is None or not parent.pure or not self._changed(parent, recipe.resolved):
            return parent, recipe
        *steps, root = self._chain(parent)
        imports = [module for each in steps for module in each.recipe.imports]
        packages = self.requirements(parent, recipe.packages)
        whole = replace(recipe, imports=(*imports, *recipe.imports), packages=tuple(packages))
        return root, whole.canonical()

    async def _refuse_conflict(self, rung: Rung, parent: Snapshot, pins: Pins) -> None:
        """Refuse versions that replace what the parent has imported.

        Its setup code, files and policy cannot be moved to the root as imports can.
        """
        if not (changed := self._changed(parent, pins)):
            return
        loaded = await self._snapshots.loaded_by(parent, rung)
        for name, version in changed.items():
            if loaded & await self._layers.modules_of(name, pins):
                raise Refusal(
                    "version_conflict",
                    f"The parent has imported {name} {version}, and these packages change it.",
                    "Make the snapshot from `base`, with the parent's setup code and the packages.",
                )

    def _changed(self, parent: Snapshot, pins: Pins) -> dict[str, str]:
        """Return the parent's versions that these would replace."""
        held = self._graph.tree.holds(parent.id)
        return {name: held[name] for name, version in pins if held.get(name, version) != version}

    def _chain(self, snapshot: Snapshot) -> list[Snapshot]:
        """Return a snapshot and its ancestors, nearest first."""
        return [snapshot, *(self._graph.ancestors(snapshot.id) if snapshot.parent else ())]
