"""A warden's loop: get a child, wait for a job, see it through, empty the cell, and repeat."""

from __future__ import annotations

import os
import select
from contextlib import suppress
from errno import EDQUOT, ENOSPC
from typing import TYPE_CHECKING, NoReturn

from ...jail.cell import Cell
from ..forking.working_set import WorkingSet
from ..saved_files.server import FileLogServer
from ..system import copying, folders
from ..system.sockets import Wire
from . import priority, setting_up, spawner, workspace_calls
from .child_process import PEER_TIMEOUT_S, ChildProcess, NoChild
from .fork_requests import ForkRequests
from .jobs import Jobs
from .watch import StopServing, Watch

if TYPE_CHECKING:
    from ..system.messages.orders import RunFrame, WarmFrame

# What a child needs in order to enter its jail, besides the pages that it touches ahead.
_START_UP_BYTES = 16 << 20


class Warden:
    """Serves the jobs of one cell. This class has only the child that it is given."""

    def __init__(self, link: Wire, cell: Cell) -> None:
        self._link = link
        self._cell = cell
        self._first_files = -1  # the directory from which each child gets its files
        self._file_log: FileLogServer | None = None  # once its child is a workspace
        link.set_send_timeout(PEER_TIMEOUT_S)

    def serve(self, child: ChildProcess | None = None) -> NoReturn:
        """Serve jobs until the link closes or something fails. Then remove the cell and exit."""
        try:
            while True:
                child = child or self._new_child()
                child.wait_until_ready()
                is_waiting = self._serve_order(child)
                if not (is_waiting and child.is_reusable):
                    self._empty_cell(child)
                    child.close()
                    child = None
        except (StopServing, EOFError):
            pass
        except Exception as cause:
            if isinstance(cause, OSError) and cause.errno in (ENOSPC, EDQUOT):
                with suppress(OSError):  # first, or the caller's next run would find it full too
                    folders.remove("work", self._cell.folder)
            spawner.report(self._link, cause)
        finally:
            with suppress(OSError):
                self._link.close()
                self._empty_cell(child)
                # The service keeps this socket open to save the files of a workspace that it stops.
                while self._file_log and self._file_log.serve():
                    pass
                self._cell.remove()
            os._exit(0)

    def _new_child(self) -> ChildProcess:
        """Start the cell's next child. The first cell of a tree has no parent to fork one."""
        raise StopServing

    def _fork_child(self) -> ChildProcess:
        """Start a child in the cell as it is."""
        raise NoChild("the first cell of a tree has no parent")

    def _serve_order(self, child: ChildProcess) -> bool:
        """Tell the service that the child is ready, and serve its order. True if it then waits."""
        jobs = Jobs(self._link, child)
        self._link.send({"op": "ready"})
        self._wait_for_order(child)
        order, code = jobs.receive()
        if order["op"] == "open":
            file_log = self._file_log = workspace_calls.serve_file_log(jobs, self._first_files)
            watch, life_s = workspace_calls.serve(jobs, order, self._fork_child)
            self._become_spawner(jobs.child, watch, life_s, has_files=True, file_log=file_log)
        if order["op"] != "run" and order["op"] != "warm":
            raise OSError(f"a {order['op']!r} frame is only for a workspace")
        child.set_oom_score(priority.RUN_OOM_SCORE)
        watch = jobs.run(order, code)
        if watch.ending == "warmed" and order["op"] == "warm" and not jobs.has_strays():
            self._become_spawner(child, watch, order["max_age_s"], order["has_files"])
        return self._conclude(jobs, order, watch)

    def _wait_for_order(self, child: ChildProcess) -> None:
        """Block until the service sends something. Raises NoChild if the child ends first."""
        poller = select.poll()
        poller.register(self._link.fd, select.POLLIN)
        poller.register(child.channel.fd, select.POLLIN)
        if child.requests:
            poller.register(child.requests.status_socket, select.POLLIN)
        if any(fd != self._link.fd for fd, _ in poller.poll()):
            raise NoChild("the parent or its waiting child has ended")

    def _conclude(self, jobs: Jobs, job: RunFrame | WarmFrame, watch: Watch) -> bool:
        """Send the job's result. True if the child is still waiting for its warden."""
        return jobs.conclude(job, watch)

    def _empty_cell(self, child: ChildProcess | None) -> None:
        """Kill every process in the cell, and wait until they have gone."""
        self._cell.kill()
        if child:
            child.discard()
        self._cell.wait_for_strays()
        if child:
            child.reap_orphans()

    def _become_spawner(
        self,
        child: ChildProcess,
        watch: Watch,
        life_s: float,
        has_files: bool,
        file_log: FileLogServer | None = None,
    ) -> NoReturn:
        """Fork wardens for the children of `child`, which has just become a parent."""
        watch.collect_output()
        watch.relay.send_all()
        child.close_meter()
        link, cell, parent = spawner.serve(
            self._link, child, watch.said["warmed"], life_s, has_files, file_log
        )
        if child.requests:  # the spawner's, and not this new warden's
            child.requests.close()
        ForkingWarden(link, cell, parent).serve()


class ForkingWarden(Warden):
    """A warden whose children are forked from a parent, and touch their usual pages ahead."""

    def __init__(self, link: Wire, cell: Cell, parent: spawner.ForkSource) -> None:
        super().__init__(link, cell)
        self._parent = parent
        self._first_files = parent.folder
        self._requests = ForkRequests(parent.wire)
        self._working_set = WorkingSet()

    def _new_child(self) -> ChildProcess:
        """Renew the cell, and ask the parent to fork a child into it."""
        cell = self._cell
        cell.renew()
        if self._parent.folder >= 0 and not cell.has_parents_files():
            for name in cell.directories:
                self._copy_from_parent(name)
        child = ChildProcess(cell, self._parent.sealed)
        child.oom_score = self._parent.oom_score
        pages, cell.touched_bytes = self._working_set.next_plan()
        if pages and cell.cgroup:  # which still has the limit of the run before
            cell.cgroup.allow_at_least(cell.touched_bytes + _START_UP_BYTES)
        child.request_fork(self._requests, pages)
        return child

    def _fork_child(self) -> ChildProcess:
        if self._parent.setup:
            raise NoChild("its setup would write over the files that the cell has by now")
        child = ChildProcess(self._cell, self._parent.sealed)
        child.oom_score = self._parent.oom_score
        self._cell.touched_bytes = 0
        child.request_fork(self._requests, b"")
        return child

    def _copy_from_parent(self, name: str) -> None:
        """Copy one of the parent's scratch directories into the cell."""
        source = folders.enter(name, self._parent.folder)
        target = folders.enter(name, self._cell.folder)
        copying.copy(source, target, lambda: self._link.send({"op": "copying"}))
        os.close(source)
        os.close(target)

    def _serve_order(self, child: ChildProcess) -> bool:
        if self._parent.setup:
            child.set_oom_score(priority.RUN_OOM_SCORE)
            setting_up.set_up(self._link, child, self._parent.setup)
        return super()._serve_order(child)

    def _wait_for_order(self, child: ChildProcess) -> None:
        self._working_set.arrived(child.pid)
        super()._wait_for_order(child)

    def _conclude(self, jobs: Jobs, job: RunFrame | WarmFrame, watch: Watch) -> bool:
        is_waiting = super()._conclude(jobs, job, watch)
        if is_waiting and job["op"] == "run" and not (job["restart"] or self._parent.setup):
            self._working_set.note(jobs.child.pid)
        return is_waiting
