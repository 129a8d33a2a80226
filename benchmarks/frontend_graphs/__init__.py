"""Random graphs through NVIDIA's frontend 1.18, each with what PyTorch computes for it in float64."""
