"""Fresh randomness in each child, unless the snapshot's setup seeded a generator on purpose."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import urandom
from sys import modules
from typing import Any

from .. import cpython

_MERSENNE_BYTES = 624 * 4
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
        if address := _numpy_state_address():
            # Straight into the generator's words: `numpy.random.seed` takes a millisecond here.
            words = (ctypes.c_char * _MERSENNE_BYTES).from_address(address)
            steps.append(lambda: ctypes.memmove(words, urandom(_MERSENNE_BYTES), _MERSENNE_BYTES))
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


def _numpy_state_address() -> int | None:
    """Return the address of numpy's global random state, unless it was seeded on purpose."""
    mtrand: Any = modules.get("numpy.random.mtrand")
    generator = mtrand and mtrand._rand._bit_generator
    # `numpy.random.seed` drops the seed sequence that the generator was made with.
    if type(generator).__name__ != "MT19937" or generator._seed_seq is None:
        return None
    mtrand.set_state((*mtrand.get_state()[:3], 0, 0.0))  # drops a normal deviate held in reserve
    return generator.ctypes.state_address
