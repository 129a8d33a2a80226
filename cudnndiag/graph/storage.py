"""How much memory the worker and a printed program give a tensor."""

from math import prod

from cudnndiag.core.dtypes import bits_of
from cudnndiag.graph.graph import GraphTensor

MOST_MASK_BYTES = 4 << 30  # of dropout's mask, which is stored only to verify
_TILE = 128


def stored_bytes(tensor: GraphTensor) -> int:
    """More than its strides span where it is stored in whole tiles, or where its batch items have offsets."""
    items, item_bits = prod(tensor.shape[:1]), 0
    if tensor.reordering.endswith("F8_128x4"):
        item_bits = 8 * prod(size + -size % _TILE for size in tensor.shape[1:])
    elif tensor.ragged_offset is not None:
        extents = (size * stride for size, stride in zip(tensor.shape[1:], tensor.strides[1:], strict=True))
        item_bits = max((*tensor.strides[:1], *extents), default=0) * bits_of(tensor.dtype)
    return max(tensor.bytes, items * item_bits // 8)
