"""What the rungs need to know about this host, and to run guests as its processes.

Start with `agents`, which starts the guest agent, and `probing`, which finds the jail that works
here. This package imports no rung.
"""
