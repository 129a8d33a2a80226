"""Reports to text, one module an output format."""
