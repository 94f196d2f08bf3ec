"""The commands, a module for each subject. A command's docstring is its `--help` text."""
