"""The jail: one file for each kernel mechanism, and two that put them in order.

A guest process lives in a *cell*. `cell.py` is the outside of one: what its warden builds, and how
it is emptied. `entry.py` is the inside: what a new process does to lock itself in.

This is part of the guest agent, so it imports only the standard library and `..guest`, and runs on
Python 3.10 and later.
"""
