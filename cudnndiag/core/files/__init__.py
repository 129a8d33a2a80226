"""Telling what a file is, and writing one safely."""
