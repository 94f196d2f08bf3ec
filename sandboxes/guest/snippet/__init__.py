"""Compiles and runs a caller's code. It shares a process with that code."""
