"""Saving a workspace's variables with pickle, and loading them into a new interpreter.

This package is no part of the agent's script. The service sends it, with cloudpickle, along with
each order that needs it (`child.saved_state`). It therefore imports the program's own copy of the
standard library, as pickling must, and a run that saves nothing never pays for it.

A save is a series of sections (`sections`): a header in JSON, then one pickle for each group of
variables that share objects. A group that fails to load takes no other with it.

Besides variables, it holds the data of the workspace's own modules (`own_modules`) and the settings
of libraries (`libraries`).
"""
