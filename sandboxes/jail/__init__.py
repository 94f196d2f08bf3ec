"""The jail that confines a guest process, with one file for each kernel mechanism.

A guest lives in a *cell*. Start at `entry.py`, the steps by which a new process locks itself in,
and then `cell.py`, which is what a warden builds and empties. A *tree* is one launcher with all the
cells nested under it.

The jail is part of the guest agent, so it imports only the standard library and `..guest.system`,
and runs on Python 3.10 and later.
"""
