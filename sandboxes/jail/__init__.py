"""The jail: one file for each kernel mechanism, and two that put them in order.

A guest process lives in a *cell*. `cell.py` is the outside of one: what its warden builds, and how
it is emptied. `entry.py` is the inside: what a new process does to lock itself in.

    plan               what the service asks for
    namespaces, view   a cell's namespaces, and the files that it sees in them
    landlock           the files that it may open
    seccomp            the filter, from `syscall_policy` and `syscall_numbers`
    broker             judges the calls that a filter cannot, each a `notification`
    cgroups            exact limits
    marks              which processes are a cell's, where it has no PID namespace
    kernel             the system calls that the standard library lacks

This is part of the guest agent, so it imports only the standard library and `..guest`, and runs on
Python 3.10 and later.
"""
