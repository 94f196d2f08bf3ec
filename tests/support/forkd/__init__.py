"""A stand-in for the forkd 0.5.3 controller, in which a forked process plays each machine.

stand_in     what a test holds: it starts the daemon, asks what it saw, and gives it faults
__main__     the daemon's process, and its orders from the test
wire         HTTP: the token, and the errors that come before any handler
routes       each route's method, path and fields
controller   the handlers for sandboxes and branches
snapshots    the handlers for snapshots and their chains
workspaces   the handlers for workspaces
errors       a handler's refusals
conduct      what a client did that forkd does not survive reliably
faults       what a test has asked to go wrong
machine      a machine's process, from outside
agent        the same, from inside

A fork is not a machine. Its code runs unconfined on this host, and is not process 1. A branch
copies neither threads nor child processes, and all copies share one temporary folder and whatever
an inherited descriptor leads to.
"""

from .stand_in import Request, StandIn

__all__ = ["Request", "StandIn"]
