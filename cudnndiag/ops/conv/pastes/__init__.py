"""Convolutions in the error text of frameworks, one module for each format."""
