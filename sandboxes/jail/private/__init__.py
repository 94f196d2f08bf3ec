"""What a cell in namespaces has of its own: scratch space, a loopback and terminals.

Each is made once for a cell, and replaced only after a guest that has left a trace in it.
"""
