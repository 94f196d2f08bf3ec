"""This machine, for the rungs whose guests are its own processes.

capacity      how much memory and CPU there is for us
interpreter   the guests' Python: where it lives and what it has installed
purity        whether a package of its is Python alone
scratch       our run-time directory, and those that dead services have left
orphans       the processes that they have left
syncing       making a directory's entries last
trees         starting the agent
probing       which jail works here, shown by trying to get out of it
"""
