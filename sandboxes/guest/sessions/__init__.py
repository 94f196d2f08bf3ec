"""The processes that serve a workspace's commands and file operations, apart from its interpreter.

    starter                     one for each tree of processes
    └─► session server          one for each workspace, from its first session on
        ├─► supervisor ─► command
        └─► file worker

All are in the guests' jail, so a path means to them what it means to a guest. Only a command joins
the cell's control group. `system.messages.sessions` has their frames.
"""
