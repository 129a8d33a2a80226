"""Finds and inspects cuDNN installations, without loading them into this process."""
