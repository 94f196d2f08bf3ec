"""Frames, sockets, files and /proc, as every process of the agent uses them.

`messages` lists what the processes say to each other. This package imports no other part of ours.
"""
