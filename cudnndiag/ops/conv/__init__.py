"""Convolution, through the legacy API and the graph API."""
