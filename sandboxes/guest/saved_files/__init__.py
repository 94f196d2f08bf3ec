"""A workspace's files as a log of changes, which its warden writes and can replay.

The service stores the log and never reads it. Logs can be joined end to end. Each record is a frame
whose `path` is a list of names under the cell's directory:

| `op` | effect |
|---|---|
| `folder` | Make the directory, and remove from it all that is not in `names`. |
| `empty` | Free the space of a file whose content follows later in the log. |
| `file` | Make an empty regular file, to which the next `data` records are written. |
| `data` | Write the blob at `offset`. |
| `close` | Give that file its `size`, `mode` and time, and note its `checksum`. |
| `symlink`, `link`, `fifo` | Make one of those. |
"""
