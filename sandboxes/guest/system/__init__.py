"""Frames, sockets, files and /proc, as every process of the agent uses them."""
