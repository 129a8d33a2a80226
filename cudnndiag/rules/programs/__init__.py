"""From what was seen inside a running program to findings."""
