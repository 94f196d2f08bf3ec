"""What the benchmarks share: a service of their own, a light client, timing and tables."""
