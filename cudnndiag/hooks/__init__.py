"""What `run` puts into a Python program. It uses only the standard library, and runs on Python 3.9 or later.

This folder is copied beside a `sitecustomize` under another name, so its imports are relative. PyTorch is never
imported here: the program's own is handed in.
"""
