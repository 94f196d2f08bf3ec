"""Branch points: making them, opening branches from them, and rolling back to them."""
