"""The first process of a virtual machine, which connects the service to the agent."""
