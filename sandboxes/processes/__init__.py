"""Runs the guest agent as processes of this host, for the `forkserver` and `local` rungs.

`agents` starts it, and `probing` finds the jail that works here. This package imports no rung.
"""
