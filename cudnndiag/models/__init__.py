"""Finds the layers of a model. Only these modules import PyTorch or ONNX, and only when such a model is given."""
