"""The engines that PyTorch passes over, as the rules built into its release 2.14.1 name them."""

from typing import NamedTuple

from cudnndiag.ops.conv.conv import Conv

OPEN_END = -1


class Block(NamedTuple):
    pass_: str
    engine: int
    first_version: int = 8000
    end_version: int = OPEN_END  # the first that is no longer blocked
    # PyTorch checks these two itself. An errata file cannot express them.
    spatial_axes: int | None = None
    sm: int | None = None

    def covers(self, version: int) -> bool:
        return self.first_version <= version and (self.end_version == OPEN_END or version < self.end_version)


PYTORCH_BLOCKS = (
    Block("fwd", 23, 90800, 91500, spatial_axes=3),
    Block("dgrad", 23, spatial_axes=3),
    Block("fwd", 5, 92301, 92400, sm=86),
    Block("fwd", 58, 92300, sm=120),
    Block("dgrad", 63, 92300, sm=120),
    Block("wgrad", 63, 92300, sm=120),
)


def pytorch_blocks(conv: Conv, engine: int | None, version: int, sm: int | None) -> bool:
    """For an engine of the graph API. A fused graph numbers its engines differently, and no rule names those."""
    return not conv.activation and any(
        (block.pass_, block.engine) == (conv.pass_, engine)
        and block.covers(version)
        and block.spatial_axes in (None, len(conv.pad))
        and block.sm in (None, sm)
        for block in PYTORCH_BLOCKS
    )
