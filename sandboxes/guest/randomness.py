"""Fresh randomness in each child, unless the snapshot's setup seeded a generator on purpose."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import urandom
from sys import modules
from typing import Any

_MERSENNE_WORDS = 624
# torch draws its own seed from at least 53 bits, so a seed below this was chosen.
_CHOSEN_SEEDS = 2**32


class Randomness:
    def __init__(self) -> None:
        self._random_is_seeded = False
        self._random_state: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around setup code. `random` keeps no sign of having been seeded, so listen for it."""
        seed = random.seed

        def noting(a: Any = None, version: int = 2) -> None:
            self._random_is_seeded = a is not None
            seed(a, version)

        random.seed = noting
        try:
            yield
        finally:
            random.seed = seed
            self._random_state = random.getstate() if self._random_is_seeded else None

    def refresh(self) -> None:
        if self._random_state:  # `random` has just reseeded itself, as it does after any fork
            random.setstate(self._random_state)
        if mtrand := modules.get("numpy.random.mtrand"):
            _refresh_numpy(mtrand)
        torch: Any = modules.get("torch")
        if torch and torch.initial_seed() >= _CHOSEN_SEEDS:
            torch.default_generator.manual_seed(int.from_bytes(urandom(7), "big") + _CHOSEN_SEEDS)
        # These notice a fork by the process id, which can repeat in another PID namespace.
        if ssl := modules.get("_ssl"):
            ssl.RAND_add(urandom(32), 32.0)
        tempfile.__dict__["_name_sequence"] = None
        if process := modules.get("multiprocessing.process"):
            process.current_process().authkey = urandom(32)
            process.current_process()._config.pop("tempdir", None)


def _refresh_numpy(mtrand: Any) -> None:
    generator = mtrand._rand._bit_generator
    # `numpy.random.seed` drops the seed sequence that the generator was made with.
    if generator._seed_seq is not None and type(generator).__name__ == "MT19937":
        words = memoryview(urandom(4 * _MERSENNE_WORDS)).cast("I").tolist()
        mtrand.set_state(("MT19937", words, _MERSENNE_WORDS))
