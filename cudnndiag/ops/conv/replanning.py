"""The sizes of a convolution that change with a program's input, and how to keep them from changing."""

from collections.abc import Mapping

from cudnndiag.core.results.finding import Fix
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.interface import InputSizes

_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_NO_TUNING = Fix(
    "take cuDNN's first choice for each shape, without timing the engines",
    pytorch="torch.backends.cudnn.benchmark = False",
)


def input_sizes(conv: Conv) -> InputSizes:
    spatial = conv.x[2:]
    # Frameworks give cuDNN a 1-D layer as a 2-D one with a height of 1.
    if len(spatial) == 2 and spatial[0] == conv.kernel[0] == 1:
        spatial = spatial[1:]
    # The padding is left out, since "same" padding changes with the size.
    layer = (conv.x[1], conv.w, conv.stride, conv.dilation, conv.dtype)
    return InputSizes(layer, {"batch size": conv.x[0], **dict(zip(_AXES[len(spatial)], spatial, strict=True))})


def fixes(padding: str, multiples: Mapping[str, int], tuned: bool) -> list[Fix]:
    code = None
    if "batch size" not in multiples:
        last_first = ["length"] if "length" in multiples else ["width", "height", "depth"]
        amounts = [
            f"0, -x.shape[-{axis}] % {multiples[name]}" if name in multiples else "0, 0"
            for axis, name in enumerate(last_first, 1)
        ]
        while amounts[-1] == "0, 0":
            amounts.pop()
        code = f"x = torch.nn.functional.pad(x, ({', '.join(amounts)}))"
    return [Fix(padding, changes_layer=True, pytorch=code)] + [_NO_TUNING] * tuned
