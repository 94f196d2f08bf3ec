"""The request path: plan a run, wait for its turn, dispatch it and record it."""
