"""Rungs, probes and policies in the graph, and the queries that route a request."""
