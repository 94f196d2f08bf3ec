"""What makes a workspace behave as a notebook. Start at `session`.

A one-shot run uses none of it, except that setup code has `sources` and `spawning` too.
"""
