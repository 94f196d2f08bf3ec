"""Who may call: tokens, permissions, and the requests that each principal has in flight."""
