"""Decides whether code is in the part of Python that Monty runs as CPython does."""
