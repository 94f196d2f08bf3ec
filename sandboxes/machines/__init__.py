"""What the virtual-machine rungs share: boot once, save the machine, and copy it for each run.

machine    what a hypervisor has to offer: a running machine, and a saved one
tunnel     the service's end of the agent's sockets inside a machine
guest      a machine with its tunnel and its parent: launching, warming, saving
parent     a saved machine as a parent, with copies restored ahead
sandbox    the rung
"""
