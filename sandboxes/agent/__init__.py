"""The service's side of the guest agent, for any rung that can hand it a connected socket.

bundle     the agent as one script
link       frames over a socket, on the event loop
cells      a parent's waiting children
exchange   one job, from sending it to its result
parent     a live parent; `resident` is a workspace
sandbox    a rung made of such parents
trial      the probe of a jail inside a container or a VM
"""
