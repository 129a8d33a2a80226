"""Text to records, and records to what was observed. It makes no findings."""
