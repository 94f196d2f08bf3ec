"""The record of every execution.

The service appends to a journal, which is the truth. Another process derives from it an index,
an on-disk RDF store, which can always be built again. docs/internals/history.md has the design.
"""
