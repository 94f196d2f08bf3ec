"""The first process of a virtual machine, which connects the service to the agent.

Start at `init`. This package imports only `system` and `jail`.
"""
