"""Does once what each child would otherwise pay for in copied pages.

The first time that Python runs a piece of code it writes all over: to its caches of attributes, to
the bytecode that it specialises, and to the table of a shared library's functions. A tree's first
parent does it, while only the agent has run there, and the others inherit that. It saves about
5% of the CPU and the page faults of `print(1)`.
"""

from __future__ import annotations

from ..snippet import script
from ..snippet.compiling import compile_script
from ..snippet.frameless import Steps
from ..snippet.statements import DEFAULT_HOOK, CodeRun
from ..snippet.warden_client import WardenClient
from ..system import sockets
from ..system.sockets import Wire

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
None
'''


def rehearse(warden: WardenClient) -> Steps[None]:
    """Receive, compile and run a sample snippet. `warden` has no job yet, so it sends nothing."""
    near, far = map(Wire, sockets.pair())
    for _ in range(_TIMES):
        near.send({"op": "touch"}, _SAMPLE)
        _, source = far.receive(take_fds=True)
        code_run = CodeRun(warden)
        yield from code_run.execute(compile_script(source, "", False), None, DEFAULT_HOOK)
        code_run.send_exit()
    near.close()
    far.close()
    script.new_main()
