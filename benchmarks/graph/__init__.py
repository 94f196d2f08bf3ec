"""The knowledge graph at scale, and the snapshot tree that grows by itself."""
