"""Tensors and nodes as plain data: built here, read from a log, and written as C. It uses no CUDA."""
