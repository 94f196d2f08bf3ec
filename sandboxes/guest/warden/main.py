"""The life of a warden: fill the cell, wait for a job, see it through, empty the cell, again."""

from __future__ import annotations

import os
import select
from contextlib import suppress
from errno import EDQUOT, ENOSPC
from typing import NoReturn

from ...jail.cell import Cell
from ...jail.plan import SCRATCH
from ..forking.working_set import WorkingSet
from ..system import copying, folders
from ..system.frames import Message
from ..system.sockets import Wire
from . import spawner, workspace_calls
from .child_process import PATIENCE_S, ChildProcess, ParentGone
from .jobs import Jobs
from .watch import ServiceGone, Watch

_TO_ARRIVE_BYTES = 16 << 20


class Warden:
    def __init__(self, link: Wire, cell: Cell) -> None:
        self._link, self._cell = link, cell
        self._working_set = WorkingSet()
        link.limit_waiting(PATIENCE_S)

    def serve_first(self, inmate: ChildProcess) -> NoReturn:
        """The first cell of a tree, whose one guest is already on its way."""
        self._live(None, inmate)

    def _live(self, origin: spawner.Origin | None, inmate: ChildProcess | None = None) -> NoReturn:
        try:
            while inmate := inmate or (origin and self._order(origin)):
                inmate.await_arrival()
                self._serve(inmate)
                self._cell.kill()
                inmate.exit_code()
                self._cell.wait_for_strays()
                inmate.reap_orphans()
                inmate.close()
                inmate = None
        except (ServiceGone, EOFError):
            pass
        except Exception as cause:
            if isinstance(cause, OSError) and cause.errno in (ENOSPC, EDQUOT):
                with suppress(OSError):  # first, or the caller's next run would find it full too
                    folders.remove("work", self._cell.folder)
            spawner.report(self._link, cause)
        finally:
            with suppress(OSError):
                self._link.close()
                self._cell.kill()
                if inmate:
                    inmate.exit_code()
                self._cell.wait_for_strays()
                self._cell.remove()
            os._exit(0)

    def _order(self, origin: spawner.Origin) -> ChildProcess:
        self._cell.renew()
        if origin.folder >= 0:
            for name in SCRATCH:
                self._inherit(name, origin.folder)
        inmate = ChildProcess(self._cell, origin.sealed)
        plan, self._cell.touched_bytes = self._working_set.next_plan()
        inmate.order["touch"] = bool(plan)
        if plan and self._cell.cgroup:  # which still has the limit of the run before
            self._cell.cgroup.allow_at_least(self._cell.touched_bytes + _TO_ARRIVE_BYTES)
        inmate.order_from(origin.orders)
        inmate.plan = plan
        return inmate

    def _inherit(self, name: str, parent_folder: int) -> None:
        source = folders.enter(name, parent_folder)
        target = folders.enter(name, self._cell.folder)
        copying.copy(source, target)
        os.close(source)
        os.close(target)

    def _serve(self, inmate: ChildProcess) -> None:
        jobs = Jobs(self._link, inmate)
        self._link.send({"op": "ready"})
        self._working_set.arrived(inmate.pid)
        self._await_order(inmate)
        job, code = jobs.receive()
        if job["op"] == "open":
            return self._keep(inmate, *workspace_calls.serve(jobs, job))
        watch = jobs.start(job, code)
        if watch.run() == "warmed" and job["op"] == "warm" and not jobs.has_strays():
            return self._keep(inmate, job, watch)
        jobs.conclude(job, watch)
        if job["op"] == "run" and not job["restart"] and watch.ending in ("exit", "rested"):
            self._working_set.note(inmate.pid)

    def _await_order(self, inmate: ChildProcess) -> None:
        poller = select.poll()
        for fd in (self._link.fd, inmate.channel.fd, inmate.status_socket):
            if fd >= 0:
                poller.register(fd, select.POLLIN)
        if any(fd != self._link.fd for fd, _ in poller.poll()):
            raise ParentGone("the parent or its waiting child has ended")

    def _keep(self, inmate: ChildProcess, job: Message, watch: Watch) -> None:
        watch.collect()
        watch.relay.send_all()
        birth = spawner.keep(self._link, inmate, job, watch.said["warmed"])
        # Only a new warden comes back from there, with a link and a cell of its own.
        Warden(birth.link, birth.cell)._live(birth.origin)
