"""What the state directory holds of workspaces and branch points, and how it gets there."""
