"""Finding a cell's processes where there is no PID namespace."""

import os
import subprocess
from contextlib import ExitStack

from warmgraph.sandboxes.jail import marks


def test_only_the_guests_family_is_searched_unless_its_launcher_has_gone():
    mark = marks.new()
    with ExitStack() as stack:

        def shell_and_its_child():
            command = ["sh", "-c", "sleep 50 & echo $!; wait"]
            shell = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            stack.enter_context(shell)
            stack.callback(marks.kill_with_group, shell.pid)
            return shell.pid, int(shell.stdout.readline())

        guest, child = shell_and_its_child()
        # No process of a cell can be there, so it is found only by a look at all of the host's.
        _, elsewhere = shell_and_its_child()
        for pid in (guest, child, elsewhere):
            marks.put(pid, mark)
        assert set(marks.descendants_with(mark, guest, [os.getpid()])) == {guest, child}
        childless = child
        assert set(marks.descendants_with(mark, guest, [childless])) == {guest, child, elsewhere}
