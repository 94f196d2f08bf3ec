"""Does once, in a parent, what each child would otherwise pay for in copied pages.

The first time that Python runs a piece of code it writes all over: to its cache of attributes, to
the bytecode that it specialises, and to the table of a shared library's functions. So a parent in
which no caller's code has run takes a sample snippet along a child's whole path. It does that last,
since imports push the agent's entries out of that cache.
"""

from __future__ import annotations

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..forking import heap
from ..forking.inherited_state import InheritedState
from ..preloading import internals, staleness
from ..preloading.catalogue import Catalogue
from ..snippet import rich_output, script
from ..snippet.frameless import Steps
from ..snippet.warden_client import WardenClient
from ..system import sockets
from ..system.sockets import Wire
from . import runner
from .channel import receive_job

_TIMES = 10  # Python 3.11 specialises a function on its eighth call
# The usual kinds of statement and expression, since each has a class in the syntax tree.
_SAMPLE = b'''
"""Text."""
import sys
from sys import maxsize as name
class Kind:
    def method(self, a: int = 1, *rest, b=None) -> None:
        assert not a < 0 <= 1 and a == 1 or a != 2 > 1 >= 0, f"{a!r:>2}"
        for each in [a, -a, (a, {a: a}, {a})][1:]:
            a += 1 * 2 - 3 / 4 // 5 % 6 ** 7 + 8
            while a is None or a in () or a not in ():
                break
            if a:
                continue
        with rest as each:
            raise each if a else (lambda: [x for x in rest if x])
        return {x: y for x, y in rest}, sum(x for x in rest)
try:
    value: int = len(str(name).split("."))
except Exception:
    pass
'''
_LAST_LINE = b"print(name)"


def prepare_for_children(inherited: InheritedState) -> Steps[None]:
    """Arrange the memory of a parent that has just warmed up, so that its children copy little."""
    if inherited.preloads.has_run_code:  # which could tell
        return heap.fill_holes()
    internals.clear_attribute_cache()
    yield from _rehearse(inherited)
    gc.collect()
    gc.freeze()
    heap.fill_holes()
    script.new_main()  # after the freeze, so that a child can collect it as it ends
    inherited.preloads.settle()


def _rehearse(inherited: InheritedState) -> Steps[None]:
    """Receive, run and finish a sample snippet, over a socket that nobody else hears."""
    catalogue = inherited.preloads.catalogue
    in_sight, importing = catalogue.state(), _harmless_import(catalogue)
    samples = (importing + _SAMPLE, _SAMPLE + importing)  # a first import takes another path
    with _leaving_no_trace() as (near, far):
        warden = WardenClient(near)
        gc.freeze()  # or these objects would be finalised with the sample's
        for sample in samples * _TIMES:
            script.new_main()
            catalogue.prepare_for_children()
            far.send({"op": "touch"}, sample + _LAST_LINE, [far.fd])
            _, source, _ = receive_job(near)
            near.close_fds()
            job: Any = defaultdict(bool)  # with no option set
            code_run = yield from runner.run_code(job, source, None, warden, inherited)
            runner.finish(job, code_run, warden, inherited)
            code_run.send_exit()
            far.fill()
            catalogue.hide_since(in_sight)


@contextmanager
def _leaving_no_trace() -> Iterator[tuple[Wire, Wire]]:
    """Yield a pair of sockets and discard output. Then put back what a run's end takes away."""
    show, modules = rich_output.show, sys.modules.copy()
    streams = sys.stdin, sys.stdout, sys.stderr  # which a package's .pth file may have replaced
    near, far = map(Wire, sockets.pair())
    stdout, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    sys.stdout = sys.__stdout__
    yield near, far
    os.dup2(stdout, 1)
    for fd in (stdout, nowhere):
        os.close(fd)
    near.close()
    far.close()
    sys.stdin, sys.stdout, sys.stderr = streams
    rich_output.show = show
    sys.modules.clear()
    sys.modules.update(modules)


def _harmless_import(catalogue: Catalogue) -> bytes:
    """Return a line that imports a preloaded module which changes nothing else, if there is one."""
    for number in catalogue.roots:
        name = catalogue.names[number]
        is_plain = catalogue.loaded >> number & 1 and not catalogue.closure_effects[number]
        if is_plain and "." not in name and not staleness.is_stale(catalogue, number):
            return f"import {name}\n".encode()
    return b""
