"""Files, archives and standard input to text."""
