"""What the virtual-machine rungs share: boot once, save the machine, and restore it for each run.

Start with `sandbox`. A rung implements the two classes in `machine`. This package imports `agent`
and `guest`, and no rung.
"""
