"""Findings about time."""
