"""E2B's API under /e2b, for its Python SDKs. A sandbox is a workspace with a deadline."""
