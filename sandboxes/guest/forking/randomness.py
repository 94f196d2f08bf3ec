"""Fresh randomness in each child, unless the snapshot's setup seeded a generator on purpose."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import urandom
from sys import modules
from typing import Any

from .. import cpython

_MERSENNE_WORDS = 624
# torch draws its own seed from at least 53 bits, so a seed below this was chosen.
_CHOSEN_SEEDS = 2**32


class Randomness:
    """The steps that reseed a new child's global random generators."""

    def __init__(self) -> None:
        self._random_is_seeded = False
        self._steps: list[Callable[[], object]] = []

    @contextmanager
    def watching_for_seed(self) -> Iterator[None]:
        """Record whether the block calls `random.seed`, of which `random` keeps no sign."""
        seed = random.seed

        def record_and_seed(a: Any = None, version: int = 2) -> None:
            self._random_is_seeded = a is not None
            seed(a, version)

        random.seed = record_and_seed
        try:
            yield
        finally:
            if random.seed is record_and_seed:
                random.seed = seed

    def prepare(self) -> None:
        """Work out, once in a parent, which generators each child has to reseed."""
        steps: list[Callable[[], object]] = []
        if self._random_is_seeded:  # `random` reseeds itself after any fork
            steps.append(partial(random.setstate, random.getstate()))
        if _numpy_is_unseeded():
            steps.append(partial(_reseed_numpy, modules["numpy"]))
        torch: Any = modules.get("torch")
        if torch and torch.initial_seed() >= _CHOSEN_SEEDS:
            seed = torch.default_generator.manual_seed
            steps.append(lambda: seed(int.from_bytes(urandom(7), "big") + _CHOSEN_SEEDS))
        # These notice a fork by the process id, which can repeat in another PID namespace.
        if ssl := modules.get("_ssl"):
            steps.append(lambda: ssl.RAND_add(urandom(32), 32.0))
        cpython.forget_temporary_names()
        if process := modules.get("multiprocessing.process"):
            steps.append(lambda: setattr(process.current_process(), "authkey", urandom(32)))
        self._steps = steps

    def refresh(self) -> None:
        """Reseed the generators of a new child."""
        for step in self._steps:
            step()


def _numpy_is_unseeded() -> bool:
    """Return whether numpy's global generator is loaded, and was not seeded on purpose."""
    mtrand: Any = modules.get("numpy.random.mtrand")
    generator = mtrand and mtrand._rand._bit_generator
    # `numpy.random.seed` drops the seed sequence that the generator was made with.
    return type(generator).__name__ == "MT19937" and generator._seed_seq is not None


def _reseed_numpy(numpy: Any) -> None:
    """Give numpy's global generator a random state. `seed()` would mark it as seeded on purpose."""
    words = numpy.frombuffer(urandom(4 * _MERSENNE_WORDS), "uint32")
    numpy.random.set_state(("MT19937", words, _MERSENNE_WORDS))
