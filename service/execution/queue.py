"""The queue of runs. Principals share the turns, and a run that sleeps makes room for another.

About one run for each core is awake at a time, so that runs do not slow each other. A quick run
spends much of its turn in passing between processes, which would leave cores idle. So while there
is a line and runs prove quick, more are let in.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from math import ceil
from time import monotonic

from ...kg import ADMIN, Principal
from ..access.permissions import over_quota
from ..schema.refusals import Refusal

_SEND_FEWER = "Wait for Retry-After, or send fewer at once."
# A run is quick if it ends or falls asleep within this time.
QUICK_S = 0.1


def most_quick(most_busy: int) -> int:
    """Return how many quick runs may be awake: about four for each core."""
    return 4 * most_busy - 3


class Queue:
    """Gives out turns to run, fairly among principals and within their quotas."""

    def __init__(
        self,
        most_busy: int,
        most_running: int,
        most_waiting: int,
        quotas_of: Callable[[str], Principal] = lambda _: ADMIN,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._clock = clock
        self.most_waiting = most_waiting
        self.awake = 0
        self.running = 0  # runs that have a turn
        self.waiting = 0  # requests that wait for a turn, a warm-up or memory
        self._extra = 0  # how many may be awake beyond `most_busy`
        self.running_of: Counter[str] = Counter()
        self.waiting_of: Counter[str] = Counter()
        self._quotas_of = quotas_of
        self._lines: OrderedDict[str, OrderedDict[Ticket, asyncio.Future[None]]] = OrderedDict()
        self.resize(most_busy, most_running)

    def resize(self, most_busy: int, most_running: int) -> None:
        """Set how many runs may keep a core busy and be under way, and start those that now fit."""
        self.most_busy = most_busy
        self.most_running = most_running
        self.advance()

    def join(self, principal: str) -> "Ticket":
        """Return a ticket for one request, or refuse it if the queue is full."""
        if refusal := self.refusal(principal):
            raise refusal
        return Ticket(self, principal)

    def refusal(self, principal: str) -> Refusal | None:
        """Return the refusal that `join` would raise, if any.

        A principal that fills the queue keeps no other from an even share of it.
        """
        quota = self._quotas_of(principal).max_queued
        if quota is None and self.waiting < self.most_waiting:
            return None
        room, own = self._free_turns(principal), self.waiting_of[principal]
        if quota is not None and own >= quota + room:
            fact = f"has {self.running_of[principal]} running and {own} waiting"
            return over_quota(principal, "maxQueued", quota, fact, _SEND_FEWER, temporary=True)
        if self.waiting < self.most_waiting + room:
            return None
        waiting_principals = {name for name, count in self.waiting_of.items() if count > 0}
        even_share = self.most_waiting / len(waiting_principals | {principal})
        if own < even_share + room:
            return None
        detail = f"The queue is full: {self.running} running, and {self.waiting} waiting."
        return Refusal("queue_full", detail, _SEND_FEWER)

    def is_crowded(self, principal: str) -> bool:
        """Return whether a batch should hold its items back, leaving half the queue to others."""
        over_half = self.waiting_of[principal] - self.most_waiting // 2
        if over_half >= 0 and over_half >= self._free_turns(principal):
            return True
        return bool(self.refusal(principal))

    def count(self, principal: str, waiting: int = 0, running: int = 0) -> None:
        """Add to the numbers of a principal's requests, and to the totals."""
        self.waiting += waiting
        self.waiting_of[principal] += waiting
        self.running += running
        self.running_of[principal] += running

    async def take_turn(self, ticket: "Ticket") -> None:
        """Wait until a ticket is given a turn."""
        if ticket.principal not in self._lines and self._free_turns(ticket.principal):
            return ticket.begin()
        turn = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(ticket.principal, OrderedDict())
        line[ticket] = turn
        if ticket.heads_line:
            line.move_to_end(ticket, last=False)
        try:
            await turn
        finally:
            # One who gives up must not stay in line, where it would use up its principal's turn.
            if line.pop(ticket, None) and not line:
                del self._lines[ticket.principal]

    def advance(self) -> None:
        """Give out free turns: to the principal with the fewest runs, then the longest wait."""
        while ready := [principal for principal in self._lines if self._free_turns(principal)]:
            principal = min(ready, key=self.running_of.__getitem__)
            line = self._lines.pop(principal)
            ticket, turn = line.popitem(last=False)
            if line:
                self._lines[principal] = line
            if not turn.cancelled():
                ticket.begin()
                turn.set_result(None)

    def take_core(self) -> float:
        """Count a run as awake. Return the time, to be given to `free_core`."""
        self.awake += 1
        return self._clock()

    def free_core(self, awake_since: float) -> None:
        """Count a run as no longer awake. Let more in if it was quick, and fewer if it was not."""
        self.awake -= 1
        if self._clock() - awake_since > QUICK_S:
            self._extra //= 2
        elif self._lines:
            self._extra = min(self._extra + 1, most_quick(self.most_busy) - self.most_busy)
        elif not self.awake:  # the next burst of runs may not be quick
            self._extra = 0

    def _free_turns(self, principal: str) -> int:
        """Return how many runs a principal could start now. Its first need not wait for a core."""
        own, quotas = self.running_of[principal], self._quotas_of(principal)
        # Runs can sleep for minutes, so a team that has any leaves the last few turns to others.
        kept = ceil(self.most_running / 8) if own and quotas.team else 0
        free = self.most_running - kept - self.running
        cores = max(self.most_busy + self._extra - self.awake, 0 if own else 1)
        within_quota = (quotas.max_concurrent or self.most_running) - own
        return max(0, min(cores, free, within_quota))


class Ticket:
    """One request's place in the queue, from its arrival to its reply. Use it in `with`."""

    def __init__(self, queue: Queue, principal: str) -> None:
        self.principal = principal
        self._queue = queue
        self._has_turn = self.heads_line = False
        self._awake_since: float | None = None
        queue.count(principal, waiting=1)

    async def turn(self) -> None:
        """Wait for a turn, unless the ticket has one already."""
        if not self._has_turn:
            await self._queue.take_turn(self)

    def begin(self) -> None:
        """Count the request as running. The queue calls this as it gives the turn."""
        self._has_turn = True
        self._queue.count(self.principal, waiting=-1, running=1)
        self._set_awake(True)

    def give_up_turn(self) -> None:
        """End the turn, and count as waiting again, at the head of the principal's line."""
        self.heads_line = True
        self._queue.count(self.principal, waiting=1)
        self._end_turn()

    def sleeping(self, asleep: bool) -> None:
        """Free the run's core for another while it sleeps, or take it back."""
        if self._has_turn:
            self._set_awake(not asleep)
            self._queue.advance()

    def _end_turn(self) -> None:
        self._queue.count(self.principal, running=-1)
        self._set_awake(False)
        self._has_turn = False
        self._queue.advance()

    def _set_awake(self, is_awake: bool) -> None:
        if is_awake and self._awake_since is None:
            self._awake_since = self._queue.take_core()
        elif not is_awake and self._awake_since is not None:
            self._queue.free_core(self._awake_since)
            self._awake_since = None

    def __enter__(self) -> "Ticket":
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_turn:
            self._end_turn()
        else:
            self._queue.count(self.principal, waiting=-1)
