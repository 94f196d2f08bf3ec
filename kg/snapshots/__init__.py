"""The tree of snapshots, as plain values and as triples."""
