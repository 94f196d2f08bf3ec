"""The process that answers users' SPARQL from a copy of the graph. `endpoint` starts it."""
