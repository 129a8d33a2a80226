"""Any graph as a formula of simple steps, and the pieces that it is computed in. The kernels are in `device/`."""
