"""Creates and deletes this service's sandboxes and snapshots on a forkd controller."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..protocol import NoRoom, NoSpace, NotStarted, Unavailable
from ..tasks import unattended
from .controller import CHECK_CONTROLLER, TAG, TIMEOUT_S, Controller, ControllerError
from .journal import PREFIX, FleetJournal

log = logging.getLogger(__name__)

# A request that makes something is seen to its end, though its caller has given up.
_CREATE_TIMEOUT_S = 180
_RETRY_PAUSES_S = (0.2, 0.5, 1.0)
_CLOSE_S = 10
_FOR_ROOM = (
    "Try again, close workspaces, or give the controller more network namespaces with forkd's "
    "`netns-setup.sh N`."
)


class Fleet:
    """All that this service has on one controller. A journal lets a sweep find it after a crash."""

    def __init__(self, controller: Controller, places: Sequence[Path], max_age_s: float) -> None:
        """Keep our journal in the first of `places`. The sweep looks in all of them."""
        self.controller = controller
        self.max_age_s = max_age_s
        self._places = places
        self._journal: FleetJournal | None = None
        # The controller picks a spawn's namespaces from those that it sees in use, and it does not
        # see those of another spawn, nor of a sandbox that is being branched.
        self._one_at_a_time = asyncio.Lock()
        self._wanted: set[str] = set()  # ids and tags. Any other of ours is to be swept up.
        self._branching: dict[str, asyncio.Task[Any]] = {}  # by sandbox
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def spawn(self, tag: str) -> str:
        """Start a sandbox from a snapshot, and return its id."""
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.in_background(self._spawn_in_turn(tag, answer))
        try:
            if self._branching:  # it is in line behind these, and a branch can take a minute
                await asyncio.wait(self._branching.values())
            return await asyncio.wait_for(asyncio.shield(answer), TIMEOUT_S)
        except BaseException as failure:
            if not answer.cancel() and not answer.exception():
                self.discard("sandboxes", answer.result())
            if isinstance(failure, TimeoutError):
                detail = f"the forkd controller spawned nothing in {TIMEOUT_S} s"
                raise Unavailable(detail, CHECK_CONTROLLER) from None
            raise

    async def branch(self, id: str) -> str:
        """Save a sandbox as a snapshot, and return its tag.

        The snapshot is flat, since a chained one is put together again for every spawn.
        """
        tag = f"{self._own_journal().name}-{next(self._numbers)}"
        making = self._branching[id] = self.in_background(self._branch(id, tag))
        making.add_done_callback(lambda _: self._branching.pop(id, None))
        try:
            await asyncio.shield(making)
        except BaseException:
            making.add_done_callback(lambda _: self.discard("snapshots", tag))
            raise
        return tag

    def discard(self, kind: str, name: str) -> None:
        """Delete one of our "sandboxes" or "snapshots" in the background."""

        async def delete() -> None:
            if name in self._branching:  # meanwhile the controller does not list it, and says 404
                await asyncio.wait([self._branching[name]])
            try:
                await self.controller.delete(kind, name)
                self._own_journal().forget(name)
            except Unavailable as failure:
                log.warning("forkd's %s is left to the sweep: %s", name, failure)

        self._wanted.discard(name)
        self.in_background(delete())

    async def sweep(self) -> list[str]:
        """Delete and name what dead services left, what we failed to delete, and what expired."""
        gone = await asyncio.to_thread(
            lambda: [*FleetJournal.abandoned(self._places, self.controller.url)]
        )
        all_deleted = False
        try:
            async with self._one_at_a_time:
                leftovers = await self._find_leftovers([*gone, *filter(None, [self._journal])])
            for kind, name in leftovers:
                await self.controller.delete(kind, name)
            for id in self._journal.ids() - self._wanted if self._journal else ():
                if ("sandboxes", id) in leftovers:
                    self._own_journal().forget(id)
            all_deleted = True
        finally:
            for journal in gone:
                journal.close(all_deleted)
        return [f"forkd's {name}" for _, name in leftovers]

    async def close(self) -> None:
        """Delete all that we have on the controller, or leave the journal for a later sweep."""
        all_deleted = False
        with suppress(TimeoutError, NotStarted):
            async with asyncio.timeout(_CLOSE_S):
                while self._tasks:
                    await asyncio.wait(self._tasks)
                self._wanted.clear()
                if self._journal:
                    await self.sweep()
                all_deleted = True
        for task in self._tasks:
            task.cancel()
        if self._journal:
            self._journal.close(all_deleted)
            self._journal = None
        await self.controller.close()

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that `close` will wait for."""
        task = unattended(asyncio.create_task(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _own_journal(self) -> FleetJournal:
        """Return this service's journal, which is created on first use."""
        try:
            self._journal = self._journal or FleetJournal.begin(
                self._places[0], self.controller.url
            )
        except OSError as cause:
            raise NoSpace(f"the journal of forkd's sandboxes cannot be kept: {cause}") from None
        return self._journal

    async def _spawn_in_turn(self, tag: str, answer: asyncio.Future[str]) -> None:
        """Give `answer` a sandbox of `tag` or a failure, unless its caller has given up."""
        async with self._one_at_a_time:
            if answer.done():
                return
            try:
                id = await self._spawn_one(tag)
            except Exception as failure:
                # A 500 with none of ours alive is a fault, and not a lack of network namespaces.
                is_500 = isinstance(failure, ControllerError) and failure.status == 500
                if is_500 and self._own_journal().ids():
                    failure = NoRoom(str(failure), _FOR_ROOM)
                if not answer.done():
                    answer.set_exception(failure)
                return
        if answer.done():
            self.discard("sandboxes", id)
        else:
            answer.set_result(id)

    async def _spawn_one(self, tag: str) -> str:
        """Spawn a sandbox, record it, and return its id.

        Never several in one request: they would share a directory, which forkd empties for a later
        spawn once the first of them has gone. The others could then not be branched.
        """
        journal = self._own_journal()
        order = {"snapshot_tag": tag, "n": 1, "per_child_netns": True}
        made = _objects(await self._post_retrying("/v1/sandboxes", order))
        if len(made) != 1 or not TAG.fullmatch(id := str(made[0].get("id"))):
            raise NotStarted("the forkd controller did not name the sandbox that it spawned")
        self._wanted.add(id)
        try:
            await asyncio.to_thread(journal.add, [id])
        except OSError as cause:
            self.discard("sandboxes", id)
            raise NoSpace(f"the journal of forkd's sandboxes cannot be kept: {cause}") from None
        return id

    async def _branch(self, id: str, tag: str) -> None:
        async with self._one_at_a_time:
            self._wanted.add(tag)
            await self._post_retrying(f"/v1/sandboxes/{id}/branch", {"tag": tag, "mode": "full"})

    async def _post_retrying(self, path: str, order: dict[str, Any]) -> Any:
        """Make a POST request, and repeat it a few times while the controller is full."""
        for pause_s in _RETRY_PAUSES_S:
            try:
                return await self.controller.ask("POST", path, order, _CREATE_TIMEOUT_S)
            except ControllerError as refusal:
                if refusal.status != 503:
                    raise
            await asyncio.sleep(pause_s)
        return await self.controller.ask("POST", path, order, _CREATE_TIMEOUT_S)

    async def _find_leftovers(self, journals: list[FleetJournal]) -> list[tuple[str, str]]:
        """Return the kind and name of everything on the controller that a sweep should delete."""
        ids = {id for journal in journals for id in journal.ids()}
        leftovers = []
        for each in _objects(await self.controller.ask("GET", "/v1/sandboxes")):
            id = str(each.get("id"))
            tag = str(each.get("snapshot_tag"))
            # By its tag too, in case the answer to its spawn was lost.
            is_ours = id in ids or any(journal.owns(tag) for journal in journals)
            age_s = time.time() - each.get("created_at_unix", time.time())
            is_old = (is_ours or _is_warmgraph_tag(tag)) and age_s > self.max_age_s + 1
            if (is_ours and id not in self._wanted) or is_old:
                leftovers.append(("sandboxes", id))
        for each in _objects(await self.controller.ask("GET", "/v1/snapshots")):
            tag = str(each.get("tag"))
            if any(journal.owns(tag) for journal in journals) and tag not in self._wanted:
                leftovers.append(("snapshots", tag))
        return [(kind, name) for kind, name in leftovers if TAG.fullmatch(name)]


def _is_warmgraph_tag(tag: str) -> bool:
    """Say whether a snapshot's tag has the form that any warmgraph service gives its own."""
    name, _, number = tag.removeprefix(PREFIX).partition("-")
    return tag.startswith(PREFIX) and len(name) == 10 and number.isdigit()


def _objects(reply: Any) -> list[dict[str, Any]]:
    """Return the JSON objects in a reply that should be a list of them."""
    return [each for each in reply if isinstance(each, dict)] if isinstance(reply, list) else []
