"""The signal that interrupts a workspace's code."""

import signal

# Not SIGINT, whose handler is the code's own to set.
INTERRUPT = signal.SIGXCPU
