"""Judging guests' connections by the graph, and recording them. The proxy is in `sandboxes`."""
