"""The life of a warden: fill the cell, wait for a job, see it through, empty the cell, again."""

from __future__ import annotations

import os
import select
from contextlib import suppress
from typing import NoReturn

from ..jail.cell import Cell
from ..jail.plan import SCRATCH
from . import fetch, folders, keeper
from .frames import Message
from .inmate import PATIENCE_S, Inmate, ParentGone
from .meter import Meter, meter_for
from .watch import ServiceGone, Watch
from .wire import Wire


class Warden:
    def __init__(self, link: Wire, cell: Cell) -> None:
        self._link, self._cell = link, cell
        link.limit_waiting(PATIENCE_S)

    def serve_first(self, inmate: Inmate) -> NoReturn:
        """The first cell of a tree, whose one guest is already on its way."""
        self._live(None, inmate)

    def _live(self, origin: keeper.Origin | None, inmate: Inmate | None = None) -> NoReturn:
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
            keeper.report(self._link, cause)
        finally:
            with suppress(OSError):
                self._link.close()
                self._cell.kill()
                if inmate:
                    inmate.exit_code()
                self._cell.wait_for_strays()
                self._cell.remove()
            os._exit(0)

    def _order(self, origin: keeper.Origin) -> Inmate:
        self._cell.renew()
        if origin.folder >= 0:
            for name in SCRATCH:
                self._inherit(name, origin.folder)
        inmate = Inmate(self._cell, origin.sealed)
        inmate.order_from(origin.orders)
        return inmate

    def _inherit(self, name: str, parent_folder: int) -> None:
        source = folders.enter(name, parent_folder)
        target = folders.enter(name, self._cell.folder)
        folders.copy(source, target)
        os.close(source)
        os.close(target)

    def _serve(self, inmate: Inmate) -> None:
        meter = meter_for(self._cell)
        work = folders.enter("work", self._cell.folder)
        try:
            self._link.send({"op": "ready"})
            job, code = self._await_job(inmate, work)
            watch = Watch(self._link, inmate, meter, job["limits"])
            meter.start(job["limits"])
            # From here on the job may have had an effect, so the service must not send it again.
            self._link.send({"op": "start"})
            with suppress(OSError):  # the watch will find out why
                inmate.channel.send(job, code)
            watch.run()
            if watch.ending == "warmed" and not self._has_strays(inmate):
                return self._keep(job, inmate, watch)
            self._conclude(job, inmate, meter, watch, work)
        finally:
            os.close(work)

    def _await_job(self, inmate: Inmate, work: int) -> tuple[Message, bytes]:
        poller = select.poll()
        for fd in (self._link.fd, inmate.channel.fd, inmate.leash):
            if fd >= 0:
                poller.register(fd, select.POLLIN)
        if any(fd != self._link.fd for fd, _ in poller.poll()):
            raise ParentGone("the parent or its waiting child has ended")
        stdin = b""
        while True:
            message, blob = self._link.receive()
            if message["op"] == "stdin":
                stdin = blob
            elif message["op"] == "file":
                _write(message["path"], blob, work)
            else:
                break
        if message["op"] == "run":
            _write(fetch.MAIN, blob, work)
        inmate.give_stdin(stdin)
        return message, blob

    def _has_strays(self, inmate: Inmate) -> bool:
        inmate.reap_orphans()
        return bool(self._cell.strays())

    def _keep(self, job: Message, inmate: Inmate, watch: Watch) -> None:
        watch.collect()
        watch.flush()
        birth = keeper.keep(self._link, inmate, job, watch.said["warmed"])
        # Only a new warden comes back from there, with a link and a cell of its own.
        Warden(birth.link, birth.cell)._live(birth.origin)

    def _conclude(
        self, job: Message, inmate: Inmate, meter: Meter, watch: Watch, work: int
    ) -> None:
        """The guest is still there unless it died, so its figures can be read before it goes."""
        cell, limits = self._cell, job["limits"]
        forked = cell.has_forked()
        usage = {"cpu_ms": round(meter.cpu_s() * 1000, 3), "peak_memory_bytes": meter.peak_bytes()}
        ending = "memory" if meter.out_of_memory() else watch.ending
        exit_code = watch.said.get("exit", {}).get("code")
        if ending != "exit":
            cell.kill()
            exit_code = inmate.exit_code()
        watch.collect()
        omitted = {}
        if job.get("fetch"):
            watch.flush()
            omitted = fetch.send_files(work, job["fetch"], limits["fetch_bytes"], self._link)
        ended = watch.said.get("ended", {})
        result = ended.get("result")
        if ending == "exit" and ended.get("describe"):
            result = watch.describe()
        if forked:
            cell.kill()
            cell.wait_for_strays()
        error = ended.get("error")
        watch.flush(
            {
                "op": "result",
                "ending": ending,
                "exit_code": exit_code if type(exit_code) is int else None,
                "completed": ended.get("completed") is True,
                "result": result if isinstance(result, str) else None,
                "error": _texts(error) if isinstance(error, dict) else None,
                "importing": str(watch.said.get("importing", {}).get("module") or ""),
                "truncated": watch.truncated or bool(omitted),
                "omitted": omitted,
                "usage": usage,
            }
        )


def _texts(error: Message) -> dict[str, str]:
    return {key: str(error.get(key, "")) for key in ("type", "message", "traceback")}


def _write(path: str, data: bytes, work: int) -> None:
    with open(folders.create(path.split("/"), work), "wb") as file:
        file.write(data)
