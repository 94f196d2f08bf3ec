"""The process that watches one cell and enforces its limits. It runs no caller's code."""
