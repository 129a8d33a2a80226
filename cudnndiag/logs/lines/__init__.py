"""Text to lines, each with its writer, rank and level, and without what terminals and loggers put on it."""
