"""Attention in the texts of frameworks, and of NVIDIA's frontend."""
