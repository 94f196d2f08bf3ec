"""Warms a parent, forks it, and gives each child state of its own."""
