"""Drives the worker: runs convolutions, proves fixes, shrinks and hunts."""
