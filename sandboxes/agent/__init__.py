"""The service's side of the guest agent, for any rung that can hand it a connected socket.

Start at `parent.AgentParent.run`: it takes a warden from a `WardenPool`, and an `Exchange` gives it
the job and reads the result. This package imports `guest`, `jail` and the modules directly in
`sandboxes`, and no rung.
"""
