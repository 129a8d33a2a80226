"""cuDNN's own log: its records, and what they say of each call."""
