"""Reads and validates a user's Turtle. It runs in a process of its own."""
