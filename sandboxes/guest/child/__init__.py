"""The process inside a cell. It runs one snippet, stays as a workspace, or becomes a parent."""
