"""Finds and kills the warm parents of a benchmark's own service."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from .. import BenchmarkError
from .launch import Service

KILL_EVERY_S = 3.0
_NOTICE_S = 10.0  # how long the service may take to see that a parent has died


class Parents:
    """The warm parents of one service, and a record of those that were killed."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._random = random.Random(0)
        self.kills: list[tuple[float, str]] = []  # when, and the id of the parent's snapshot

    def live(self) -> dict[str, list[int]]:
        """Return the pids of each live snapshot's parents, by its id."""
        parents = {each["id"]: each["parents"] for each in self._get("/snapshots")}
        return {ref: [each["pid"] for each in found] for ref, found in parents.items() if found}

    @contextmanager
    def dying(self) -> Iterator[None]:
        """Kill a parent every few seconds while the block runs."""
        done = threading.Event()

        def keep_killing() -> None:
            pause = KILL_EVERY_S / 6  # so that even a short load sees one
            while not done.wait(pause):
                pause = KILL_EVERY_S
                if live := [(ref, pid) for ref, pids in self.live().items() for pid in pids]:
                    ref, pid = self._random.choice(live)
                    if self._kill(pid):
                        self.kills.append((time.monotonic(), ref))

        with ThreadPoolExecutor(1) as pool:
            killer = pool.submit(keep_killing)
            try:
                yield
            finally:
                done.set()
            killer.result()

    def keep_only(self, snapshots: Sequence[str]) -> None:
        """End the parents of every other snapshot, and wait until the service has seen it."""
        deadline = time.monotonic() + _NOTICE_S
        while others := {ref: pids for ref, pids in self.live().items() if ref not in snapshots}:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"These parents are still reported as live: {others}")
            for pids in others.values():
                for pid in pids:
                    self._kill(pid)
            time.sleep(0.2)

    def _kill(self, pid: int) -> bool:
        """Kill a process if it is under our service, and say whether it was."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)  # remembers the start time, so a reused pid is safe
            if self._service.pid in [ancestor.pid for ancestor in process.parents()]:
                process.kill()
                return True
        return False

    def _get(self, path: str) -> Any:
        with self._service.connect() as client:
            status, _, body = client.get(path)
        if status != 200:
            raise BenchmarkError(f"GET {path} answered HTTP {status}: {body}")
        return body
