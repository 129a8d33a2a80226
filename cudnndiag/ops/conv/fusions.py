"""Whether a logged graph is exactly the fusion that `graphs.py` builds: conv + z + bias, with or without ReLU."""

from itertools import pairwise

from cudnndiag.graph.graph import Graph, Node

_NO_UPPER_CLIP = 3e38


def is_plain_fusion(graph: Graph) -> bool:
    """For a graph whose nodes have the right modes. They must also form a chain, on tensors of the right sizes."""
    if len(graph.nodes) < 3 or any(first.port("Y") != second.port("X") for first, second in pairwise(graph.nodes)):
        return False
    convolution, add_z, add_bias, *relu = graph.nodes
    y, z, bias = graph.at(graph.nodes[-1], "Y"), graph.at(add_z, "B"), graph.at(add_bias, "B")
    if not (y and z and bias) or z.shape != y.shape:
        return False
    per_channel = bias.shape == tuple(size if axis == 1 else 1 for axis, size in enumerate(y.shape))
    between = (graph.at(node, "Y") for node in graph.nodes[:-1])
    scales = (convolution.setting("alpha", 1), add_bias.setting("alpha1", 1), add_bias.setting("alpha2", 1))
    all_virtual = all(tensor and tensor.virtual for tensor in between)
    return per_channel and all_virtual and scales == (1, 1, 1) and all(map(_is_plain_relu, relu))


def _is_plain_relu(node: Node) -> bool:
    upper_clip = node.setting("upperClip")
    unclipped = not isinstance(upper_clip, float) or upper_clip > _NO_UPPER_CLIP
    return unclipped and node.setting("lowerClip", 0) == 0 and node.setting("lowerClipSlope", 0) == 0
