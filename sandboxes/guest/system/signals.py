"""The signal that interrupts a workspace's code, and a cheap way to set a handler."""

import signal
from importlib import import_module

# Not SIGINT, whose handler is the code's own to set.
INTERRUPT = signal.SIGXCPU
# The module beneath `signal`, whose enums would cost each new process copies of many pages.
_native = import_module("_signal")
set_handler = _native.signal
DEFAULT = _native.SIG_DFL
