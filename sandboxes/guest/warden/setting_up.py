"""Has a waiting child do its snapshot's setup, where the result of that cannot be forked."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from ..system.sockets import Wire
from .child_process import ChildProcess, NoChild
from .watch import Watch

if TYPE_CHECKING:
    from ..system.messages.orders import SetUpFrame

_LONGEST_TEXT = 2000


def set_up(link: Wire, child: ChildProcess, job: SetUpFrame) -> None:
    """Watch the child do the setup, under a warm-up's limits. Raises NoChild if it fails.

    What the setup then holds is added to the memory that the child's own job may use.
    """
    meter = child.new_meter()
    meter.start(job["limits"])
    watch = Watch(link, child, meter, job, {})
    with suppress(OSError):  # the watch will find out why
        child.channel.send(job)
    ending = watch.run()
    watch.collect_output()
    watch.relay.send_all()
    if ending != "exit" or watch.said["exit"].get("code") != 0:
        error = watch.said.get("ended", {}).get("error")
        cause = error.get("message") if isinstance(error, dict) else meter.memory_ending() or ending
        raise NoChild(f"the snapshot's setup failed in a child: {cause}"[:_LONGEST_TEXT])
    child.cell.touched_bytes += meter.held_bytes()
