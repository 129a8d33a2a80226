"""The work of each command, with no click in it."""
