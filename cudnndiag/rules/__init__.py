"""Evidence to findings and candidate fixes. Pure functions, one module a category."""
