"""What a warden does so that a workspace can go on after a crash or a limit."""
