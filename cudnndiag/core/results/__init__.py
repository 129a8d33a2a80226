"""What a diagnosis is made of: evidence, findings and the report."""
