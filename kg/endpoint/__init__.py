"""Answers users' SPARQL from a copy of the graph, in a process of its own."""
