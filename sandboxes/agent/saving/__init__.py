"""The service's end of saving and restoring a workspace. The bytes are passed on, never read."""
