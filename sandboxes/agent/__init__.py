"""The service's side of the guest agent, for any rung that can hand it a connected socket.

bundle        the agent as one script
link          frames over a socket, on the event loop
cells         a parent's waiting children
exchange      one job, from sending it to its result; `bridge` serves its callbacks
parent        a live parent; `resident` is a workspace
preloaded     what a parent has imported, and so which jobs it suits
environment   the variables that come too late for a warm process
sandbox       a rung made of such parents
trial         the probe of a jail inside a container or a VM
"""
