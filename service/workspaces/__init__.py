"""Workspaces: children that keep their state between calls, and branches of them."""
