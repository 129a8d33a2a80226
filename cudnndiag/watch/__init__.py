"""Runs the user's program, and follows its output, its logs and the files that it loads."""
