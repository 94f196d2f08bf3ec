"""A long run amid faults, followed by a search for leaks."""
