"""Fresh randomness in each child, for every generator that was seeded from the system.

The standard library's generators are handled here. The ontology describes those of other
libraries, as :RandomSource (`random_sources`).
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from os import urandom
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ..preloading.catalogue import Catalogue
from ..preloading.effects import Action
from ..preloading.spies import Listener, Spy
from .fork_safety import Unforkable
from .random_sources import (
    SHORTEST_SEED_BYTES,
    DescribedGenerator,
    SystemSeeds,
    compile_text,
    evaluate,
)

if TYPE_CHECKING:
    from ..system.messages.orders import RandomSourceFields

_MERSENNE_WORDS = 624
_FRESH = "fresh_generator_"
# The frames that lie between a caller and the system's entropy.
_PASSING_ON = ("random", "secrets", __name__, Spy.__module__)


class Randomness:
    """Finds a parent's generators, and reseeds those of a new child."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.sources: list[RandomSourceFields] = []
        self._catalogue = catalogue
        self._seeds = SystemSeeds()
        self._system_seeded: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._shared: dict[int, Any] = {}  # the generator behind each `random` module's functions
        self._found: dict[tuple[str, int], DescribedGenerator] = {}
        self._spied: list[tuple[Any, str, Spy]] | None = None
        # While imports are recorded: each system-seeded generator, with its last known state.
        self._import_states: dict[int, tuple[Any, Any]] | None = None
        # By module: how to get the state of its own generator if that was chosen, and to set it.
        self._kept: dict[str, tuple[Callable[..., Any], ...]] = {}
        self._is_in_setup = False
        self._chosen_count = 0  # of the seeds and states that `random` has been given
        # Once setup has read entropy itself: that count, and which generators had a chosen seed.
        self._before_own_entropy: tuple[int, set[tuple[str, int]]] | None = None
        self._steps: list[Callable[[], object]] = []

    def watch(self) -> None:
        """Start noting how each generator is seeded, of which `random` keeps no sign."""
        if self._spied is None:
            self._spied = []
            for module in self._catalogue.find("random"):
                self.watch_module(module)
            for source in self.sources:
                for module in self._catalogue.find(source["module"]):
                    self.watch_library(source, module)

    def watch_library(self, source: RandomSourceFields, module: Any) -> None:
        """Run a source's :watch on a module that has been imported, if seeds are being noted."""
        if self._spied is not None and source["watch"]:
            names = {"module": module, "seeds": self._seeds, "spy": partial(self._spy, module)}
            names["keep"] = lambda *both: self._kept.update({source["module"]: both})
            with suppress(Exception):  # it does not fit this version of the library
                exec(compile_text(source["watch"], "exec"), names)

    @contextmanager
    def watching_setup(self) -> Iterator[None]:
        """Notice if the setup code in the block reads the system's entropy itself."""
        spy = Spy(os.urandom, self._on_os_urandom)
        os.urandom = spy
        self._is_in_setup = True
        yield
        self._is_in_setup = False
        spy.listener = None
        if os.urandom is spy:
            os.urandom = spy.__wrapped__

    def refuse_own_seeds(self) -> None:
        """Raise Unforkable if setup has read entropy, and has given a generator a seed since.

        The seed may have come from that entropy. Each child then needs its own, and only running
        the setup again keeps all that was made from it in step.
        """
        if self._before_own_entropy:
            count, chosen = self._before_own_entropy
            self._before_own_entropy = None
            if self._chosen_count > count or self._chosen_generators() - chosen:
                raise Unforkable("it may seed a random generator from entropy that it read itself")

    def watch_module(self, module: Any) -> None:
        """Spy on a `random` module that has just been imported, if seeds are being noted."""
        shared = getattr(module, "_inst", None)  # which a program's own random.py lacks
        if self._spied is None or shared is None or type(module.seed) is Spy:
            return
        if id(shared) not in self._shared:
            self._shared[id(shared)] = shared
            self._note_seeding(shared, is_system=True)
        listeners: list[tuple[Any, str, Listener]] = [
            (module.Random, "seed", self._on_seed),
            (module.Random, "setstate", self._on_setstate),
            (module, "seed", lambda bound, *a, **k: self._on_seed(bound.__func__, shared, *a, **k)),
            (module, "setstate", lambda bound, state: shared.setstate(state)),
            (module, "_urandom", self._on_urandom),
        ]
        for holder, name, listener in listeners:
            self._spy(holder, name, listener)

    def _spy(self, holder: Any, name: str, listener: Listener) -> None:
        """Have calls of a function go through `listener`, until `stop_watching`."""
        if self._spied is not None and not any(each[:2] == (holder, name) for each in self._spied):
            spy = Spy(getattr(holder, name), listener)
            setattr(holder, name, spy)
            self._spied.append((holder, name, spy))

    def stop_watching(self) -> None:
        """Take the spies out again. One that code has kept goes on noting seeds."""
        for holder, name, spy in self._spied or ():
            if vars(holder).get(name) is spy:
                setattr(holder, name, spy.__wrapped__)
        self._spied = None

    @contextmanager
    def one_import(self) -> Iterator[None]:
        """Follow the generators during an import. Raises Unforkable if it seeds another's."""
        generators = dict(self._system_seeded)
        self._import_states = {key: (each, each.getstate()) for key, each in generators.items()}
        for each in self._found.values():
            each.was_system_seeded = each.is_system_seeded()
            each.has_moved()
        chosen_before = self._shared.keys() - generators.keys()
        yield
        self._import_states = None
        newly_chosen = self._shared.keys() - self._system_seeded.keys() - chosen_before
        if newly_chosen or any(
            each.was_system_seeded and not each.is_system_seeded() for each in self._found.values()
        ):
            raise Unforkable("it seeds a random generator that other code uses too")

    def note_entropy(self, data: bytes) -> None:
        """Record that the import under way has read the system's entropy."""
        self._seeds.add(data)
        self._seeds.unexplained.add(int.from_bytes(data, "big"))

    def has_drawn(self, number: int) -> bool:
        """Return whether a module, which has run since the last call, has made random values.

        A seed does not count if it went into a generator that each child reseeds, and nothing
        counts that the ontology describes.
        """
        has_drawn = False
        states = self._import_states or {}
        for key, (generator, before) in states.items():
            if (now := generator.getstate()) != before:
                has_drawn = True
                states[key] = generator, now
                if key in self._shared:  # so that a program that has seeded it gets what follows
                    bits = 32 * ((now[1][-1] - before[1][-1]) % _MERSENNE_WORDS)
                    self._catalogue.add_effect(number, Action(partial(generator.getrandbits, bits)))
        self.find_generators()
        used = [each for each in self._found.values() if each.has_moved()]
        has_drawn |= bool(used or self._seeds.unexplained)
        self._seeds.unexplained.clear()
        name = f"{self._catalogue.names[number]}."
        return has_drawn and not any(name.startswith(f"{each['module']}.") for each in self.sources)

    def find_generators(self) -> None:
        """Look for the generators that the ontology describes. Frozen objects cannot be found."""
        for source in self.sources:
            for module in self._catalogue.find(source["module"]):
                names = {
                    "module": module,
                    "instances": self._instances,
                    "seeds": self._seeds,
                    "urandom": urandom,
                }
                for generator in evaluate(source["generators"], names) or ():
                    key = source["reseed"], id(generator)
                    if key not in self._found:
                        self._found[key] = DescribedGenerator(
                            source, names | {"generator": generator}
                        )
        self._seeds.has_new = False

    def prepare(self) -> None:
        """Work out, once in a parent, which generators each child has to reseed."""
        self.stop_watching()
        steps: list[Callable[[], object]] = [
            partial(generator.setstate, generator.getstate())  # `random` reseeds it at any fork
            for key, generator in self._shared.items()
            if key not in self._system_seeded
        ]
        for key, each in self._system_seeded.items():
            if key in self._shared:  # and so of `random`'s own class, whose C half will do
                each.gauss_next = None
                native: Any = super(type(each), each)
                steps.append(native.seed)
            else:
                steps.append(each.seed)
        for each in self._found.values():
            if each.source["reseed"] and each.is_system_seeded():
                code = compile(each.source["reseed"], "<:reseed>", "exec", dont_inherit=True)
                steps.append(partial(exec, code, each.names))
        self._steps = steps

    def saved_state(self) -> dict[str, Any]:
        """Return what to pickle with a workspace's variables, for `restore`.

        That is the state of each module's own generator that code has seeded, and each generator
        that the system has seeded. Those are entries of their own, so that one fails alone.
        """
        chosen = {}
        shared = getattr(sys.modules.get("random"), "_inst", None)
        if shared and id(shared) in self._shared.keys() - self._system_seeded.keys():
            chosen["random"] = shared.getstate()
        for name, (get_state, _) in self._kept.items():
            with suppress(Exception):
                if name in sys.modules and (state := get_state()) is not None:
                    chosen[name] = state
        self.find_generators()
        fresh = [
            ("", "generator.seed()", each)
            for key, each in self._system_seeded.items()
            if key not in self._shared
        ]
        fresh += [
            (each.source["module"], each.source["reseed"], each.names["generator"])
            for each in self._found.values()
            if each.names["generator"] is not each.names["module"] and each.is_system_seeded()
        ]
        entries = {f"{_FRESH}{number}": each for number, each in enumerate(fresh)}
        return entries | {"random": chosen, "random_seeds": list(self._seeds.numbers)}

    def restore(self, entries: dict[str, Any]) -> None:
        """Take another interpreter's `saved_state` out of `entries`, and do as a fork would."""
        self._seeds.numbers |= dict.fromkeys(entries.pop("random_seeds", ()))
        self._seeds.has_new = True
        for name, state in entries.pop("random", {}).items():
            with suppress(Exception):
                module = import_module(name)
                set_state = module.setstate if name == "random" else self._kept[name][1]
                set_state(state)
        for key in [key for key in entries if key.startswith(_FRESH)]:
            name, reseed, generator = entries.pop(key)
            names = {"module": sys.modules.get(name), "generator": generator, "urandom": urandom}
            with suppress(Exception):
                exec(compile_text(reseed, "exec"), names | {"seeds": self._seeds})

    def refresh(self) -> None:
        """Reseed the generators of a new child."""
        for step in self._steps:
            step()

    def _instances(self, kind: type) -> list[Any]:
        """Return the objects of a class, if a seed has been drawn since the last search."""
        if not self._seeds.has_new:
            return []
        objects = gc.get_objects()
        kinds = {each for each in set(map(type, objects)) if kind in each.__mro__}
        return [each for each in objects if type(each) in kinds]

    def _on_seed(self, seed: Any, generator: Any, a: Any = None, version: int = 2) -> None:
        seed(generator, a, version)
        self._note_seeding(generator, is_system=a is None)

    def _on_setstate(self, setstate: Any, generator: Any, state: object) -> None:
        setstate(generator, state)
        self._note_seeding(generator, is_system=False)

    def _on_urandom(self, read: Any, size: int) -> bytes:
        data = read(size)
        self._seeds.add(data)
        if self._is_in_setup:
            self._note_own_entropy(size)
        return data

    def _on_os_urandom(self, read: Any, size: int) -> bytes:
        self._note_own_entropy(size)
        return read(size)

    def _note_own_entropy(self, size: int) -> None:
        """Record how things stand, the first time that setup's own code reads entropy."""
        if self._before_own_entropy is None and _is_read_by_main(size):
            self._before_own_entropy = self._chosen_count, self._chosen_generators()

    def _chosen_generators(self) -> set[tuple[str, int]]:
        """Return the keys of the described generators that have been given a seed."""
        self._seeds.has_new = True
        self.find_generators()
        return {
            key
            for key, each in self._found.items()
            if (each.was_system_seeded or each.source["state"]) and not each.is_system_seeded()
        }

    def _note_seeding(self, generator: Any, is_system: bool) -> None:
        key = id(generator)
        states = self._import_states
        if is_system:
            self._system_seeded[key] = generator
            if states is not None and not _is_finding_tmp():
                states[key] = generator, generator.getstate()
        else:
            self._chosen_count += 1
            self._system_seeded.pop(key, None)
            if states is not None:
                states.pop(key, None)


def _is_read_by_main(size: int) -> bool:
    """Return whether it is the code of `__main__` that is asking for this much entropy."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _PASSING_ON:
        # numpy seeds itself so, from native code that has no frame. `seeds` follows that number.
        if frame.f_code.co_name == "getrandbits" and size == SHORTEST_SEED_BYTES:
            return False
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "__main__"


def _is_finding_tmp() -> bool:
    """Return whether `tempfile.gettempdir` is running. It keeps none of the names that it draws."""
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "_get_default_tempdir":
            return True
    return False
