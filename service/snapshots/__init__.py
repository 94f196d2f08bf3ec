"""Making, storing, warming, revoking and deleting snapshots and their package layers."""
