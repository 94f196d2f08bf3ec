"""The REST interface.

Start at `app`. Every request passes `gate`, which finds its principal, and then reaches a function
in `routes/`, which calls the service. Only `server` imports this package.
"""
