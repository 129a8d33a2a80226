"""Scaled dot-product attention, as PyTorch, JAX and Transformer Engine give it to cuDNN."""
