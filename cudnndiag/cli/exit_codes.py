"""The exit codes that are not a verdict's own."""

BAD_USAGE = 2
UNDETERMINED = 3
INTERRUPTED = 130
