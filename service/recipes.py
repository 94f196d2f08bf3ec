"""Turns what a caller asks of a snapshot into a parent and a recipe, with its packages resolved."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..kg import KnowledgeGraph, Recipe, Snapshot
from .installer import Pins
from .layers import Layers, name_of
from .problems import Refusal


class Recipes:
    def __init__(self, graph: KnowledgeGraph, layers: Layers) -> None:
        self._graph, self._layers = graph, layers

    def requirements(self, parent: Snapshot, packages: Sequence[str]) -> list[str]:
        """The whole chain's. A later requirement for a package replaces an earlier one."""
        self._layers.check_allowed(packages)
        by_name: dict[str, list[str]] = {}
        steps = [each.recipe.packages for each in reversed(self._chain(parent))]
        for step in (*steps, packages):
            by_name |= {n: [r for r in step if name_of(r) == n] for n in map(name_of, step)}
        return [requirement for group in by_name.values() for requirement in group]

    def known(self, parent: Snapshot, recipe: Recipe) -> tuple[Snapshot, Recipe] | None:
        """As `complete`, if that needs no package index."""
        if not recipe.packages:
            return parent, recipe
        pins = self._layers.already_resolved(self.requirements(parent, recipe.packages))
        if pins is None or self._graph.ban_on(pins):
            return None
        return self._placed(parent, recipe, pins)

    async def complete(self, parent: Snapshot, recipe: Recipe) -> tuple[Snapshot, Recipe]:
        if found := self.known(parent, recipe):
            return found
        # If the kept answer has since been banned, a newer version may not be.
        pins = await self._layers.resolve(self.requirements(parent, recipe.packages), afresh=True)
        if ban := self._graph.ban_on(pins):
            raise Refusal(403, "package_banned", ban, "Ask for a version that is not banned.")
        return self._placed(parent, recipe, pins)

    def _placed(self, parent: Snapshot, recipe: Recipe, pins: Pins) -> tuple[Snapshot, Recipe]:
        """A parent that has imported another version of a package cannot pass its state on."""
        recipe = replace(recipe, resolved=pins).canonical()
        if parent.parent is None:
            return parent, recipe
        held, chain = self._graph.holds(parent.id), self._chain(parent)
        changed = [name for name, version in recipe.resolved if held.get(name, version) != version]
        if not changed:
            return parent, recipe
        if parent.pure:
            imports = [module for each in chain[:-1] for module in each.recipe.imports]
            packages = self.requirements(parent, recipe.packages)
            whole = replace(recipe, imports=(*imports, *recipe.imports), packages=tuple(packages))
            return chain[-1], whole.canonical()
        words = set(re.findall(r"\w+", " ".join(each.recipe.setup for each in chain).lower()))
        for name in changed:
            if name.replace("-", "_") in {*words, *parent.provides}:
                raise Refusal(
                    409,
                    "version_conflict",
                    f"The parent has imported {name} {held[name]}, and these packages change it.",
                    "Make the snapshot from `base`, with the parent's setup code and the packages.",
                )
        return parent, recipe

    def _chain(self, snapshot: Snapshot) -> list[Snapshot]:
        return [snapshot, *(self._graph.ancestors(snapshot.id) if snapshot.parent else ())]
