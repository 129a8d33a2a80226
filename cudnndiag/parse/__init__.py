"""Text to evidence, one module a format."""
