"""The installed rungs: starting them, probing them and tracking their health."""
