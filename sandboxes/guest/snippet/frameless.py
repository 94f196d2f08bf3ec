"""Calls a snippet with no Python frame beneath it, as `python main.py` does.

After a plain `exec(code)` the agent's frames lie under the snippet's. They would show in
`inspect.stack()`, `traceback.print_stack()` and warnings, and use up some of the recursion limit.
Two behaviours of CPython let the agent get out of the way:

1. After an uncaught SystemExit has unwound the last frame, CPython reads its `code` attribute. The
   boot script raises `launch(steps)`, whose `code` is a property that runs the whole guest. That
   property and the loop in it (`driver`) are made only of C functions, so they have no frame.
2. Closing a generator that waits in `yield from x` calls `x.close()` before the generator's frame
   is resumed, and throws whatever that raises into the generator.

So each function on the way from `child.main` to a caller's code is a generator (`Steps`), called
with `yield from`. A suspended generator is not on the stack. `yield from call(f)` goes like this:

    call      makes a `_catch` generator that waits on a `_Delegate` whose `close` is `f`
    call      yields that generator, which suspends every function of the agent
    driver    closes it, so CPython calls `f` on an empty stack
    _catch    records what `f` raised, or the GeneratorExit that means that it returned
    driver    asks for the next step, and `call` returns the exception or None

tests/sandboxes/guest/test_same_as_python.py checks the stack and the recursion depth.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from operator import methodcaller
from sys import setprofile, settrace
from typing import Any, TypeVar

from .. import cpython

T = TypeVar("T")
# A function of the agent that may call a caller's code. `yield from` it to get its result, a T.
Steps = Generator[Any, None, T]


class _Launch(SystemExit):
    """An exit request that calls `drive` when CPython reads its exit code."""

    code = property(methodcaller("drive"))  # pyright: ignore[reportAssignmentType, reportIncompatibleVariableOverride]
    drive: Callable[[], object]


class _Delegate:
    """An endless iterator whose `close` method is the function to be called."""

    def __init__(self, callee: Callable[[], object]) -> None:
        self.close = callee

    def __iter__(self) -> _Delegate:
        return self

    def __next__(self) -> None:
        return None


def _catch(callee: Callable[[], object], caught: list[BaseException]) -> Steps[None]:
    """Wait to be closed, which calls `callee`, and then add the exception to `caught`."""
    try:
        yield from _Delegate(callee)
    except BaseException as error:
        # A tracer that the snippet left on must not follow the agent.
        settrace(None)
        setprofile(None)
        caught.append(error)


cpython.let_stop_iteration_through(_catch)


def call(callee: Callable[..., object], *args: object) -> Steps[BaseException | None]:
    """Call `callee(*args)` on an empty stack. Returns the exception that it raised, or None."""
    caught: list[BaseException] = []
    catcher = _catch(partial(callee, *args), caught)
    next(catcher)
    yield catcher
    error = caught.pop()
    traceback = error.__traceback__
    error.__traceback__ = traceback and traceback.tb_next  # without the frame of `_catch`
    return None if type(error) is GeneratorExit and not error.__traceback__ else error


def driver(steps: Steps[None]) -> Callable[[], None]:
    """Return a C function that does `for catcher in steps: catcher.close()`."""
    return partial(deque(maxlen=0).extend, map(methodcaller("close"), steps))


def launch(steps: Steps[None]) -> BaseException:
    """Return an exception that runs `steps` when it is raised from the top of the boot script."""
    start = _Launch()
    start.drive = driver(_from_depth_zero(steps))
    return start


def _from_depth_zero(steps: Steps[None]) -> Steps[None]:
    """Run `steps`, with the driver's own calls taken off the recursion depth."""
    if cpython.C_CALLS_COUNT_AS_RECURSION:
        probe_error = yield from call(exec, cpython.DEPTH_PROBE, {})
        cpython.discount_recursion(probe_error)
    yield from steps
