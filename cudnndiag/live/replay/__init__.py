"""Runs the operations of a log again."""
