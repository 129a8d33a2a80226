"""Tensors between guard zones, and the comparison of a result with its reference. The kernels are in `common.cuh`."""
