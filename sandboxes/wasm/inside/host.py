"""The functions that the worker provides. Bytes cross as Latin-1 text, which is the quickest."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

_world = import_module("wit_world")

job: Callable[[], str] = _world.job
tell: Callable[[str], None] = _world.tell
listen: Callable[[float], str] = _world.listen
cpu: Callable[[], float] = _world.cpu
