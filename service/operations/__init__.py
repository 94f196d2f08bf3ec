"""What operators ask for, and the maintenance that runs between requests."""
