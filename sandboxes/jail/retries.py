"""Makes Python repeat a brokered call that a signal has interrupted.

A call that waits for the broker fails with EINTR when a signal comes, and no flag prevents that
until the broker has taken it. Python expects no EINTR from these calls, which never wait elsewhere.
"""

from __future__ import annotations

import errno
import functools
import gc
import os
import socket
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from . import landlock
from .plan import Plan

# Not `open`, which Python repeats by itself.
_BROKERED_UNDER_LANDLOCK = """
    chmod fchmod lchmod chown fchown lchown utime link unlink remove setsid setpgid setpgrp
    setpriority nice kill killpg sched_setaffinity sched_setparam sched_setscheduler
"""


def install(plan: Plan) -> None:
    """Replace the functions whose calls are brokered under `plan`. Forks inherit the change."""
    install_in_socket(plan, socket)
    if plan.landlock and not plan.namespaces:
        _replace_in_os([name for name in _BROKERED_UNDER_LANDLOCK.split() if hasattr(os, name)])


def install_in_socket(plan: Plan, module: Any) -> None:
    """Replace the brokered methods in one copy of `socket`: the agent's, or the program's."""
    if getattr(module, "__file__", None) != socket.__file__:
        return
    if plan.confined and plan.landlock < landlock.ABI_UNIX_SOCKETS:
        for name in ("connect", "connect_ex"):
            setattr(module.socket, name, _RepeatedConnect(getattr(module.socket, name)))
    if plan.landlock and not plan.namespaces:
        module.socket.listen = Repeated(module.socket.listen)


class Repeated:
    """Stands for a built-in function, and calls it until it is not interrupted."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function)
        self.__module__ = "os"  # where pickle finds it

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        while True:
            try:
                result = self._function(*args, **keywords)
            except BaseException as error:
                # One that a signal handler has raised is the snippet's own, and has its frame.
                assert error.__traceback__
                error.__traceback__ = error.__traceback__.tb_next
                if error.__traceback__ or not isinstance(error, InterruptedError):
                    raise
            else:
                if self._took_effect(result, *args):
                    return result

    def __get__(self, instance: object, _: object = None) -> Any:
        is_method = instance is not None and hasattr(self._function, "__get__")
        return MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> str:
        return self._function.__name__

    def _took_effect(self, result: Any, *args: Any) -> bool:
        return True


class _RepeatedConnect(Repeated):
    """Python takes an interrupted `connect` to be still under way, and reports success."""

    def _took_effect(self, result: Any, *args: Any) -> bool:
        if result:  # the errno of `connect_ex`
            return result != errno.EINTR
        try:
            args[0].getpeername()
        except OSError as error:
            return error.errno != errno.ENOTCONN
        return True


def _replace_in_os(names: list[str]) -> None:
    """Replace these functions of `os`, also where loaded modules hold them as default arguments."""
    replacements = {id(getattr(os, name)): Repeated(getattr(os, name)) for name in names}
    for name in names:
        original = getattr(os, name)
        setattr(os, name, replacements[id(original)])
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supporting:
                supporting.add(getattr(os, name))
    for each in gc.get_objects():  # as `tempfile` does with `unlink`
        defaults = each.__defaults__ if type(each) is FunctionType else None
        if defaults and any(id(value) in replacements for value in defaults):
            each.__defaults__ = tuple(replacements.get(id(value), value) for value in defaults)
