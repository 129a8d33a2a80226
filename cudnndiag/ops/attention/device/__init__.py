"""The part that runs in the worker."""
