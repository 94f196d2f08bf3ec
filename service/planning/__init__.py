"""Asks the graph which rungs may run a request, and which snapshot it is forked from."""
