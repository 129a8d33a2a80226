"""The convolutions of the built-in suite of `check`."""

from typing import cast

from cudnndiag.core.dtypes import FIRST_WITH_BF16
from cudnndiag.core.resources import data_of
from cudnndiag.core.tensor import LAYOUTS
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.suite import Layer, load_suite

# Each variant of a depthwise layer makes cuDNN compile up to three engines.
_DEPTHWISE_LAYOUTS = {"f32": "nchw", "f16": "nhwc", "bf16": "nchw"}


def _variant(conv: Conv, dtype: str, layout: str) -> Conv:
    conv = conv.typed(dtype, "f32").laid_out(layout)
    # The legacy API's heuristics take three seconds over this pass, as long as the whole suite without it.
    slow = conv.groups > 1 and dtype == "bf16" and conv.pass_ == "wgrad"
    return conv.but(api="graph") if slow else conv


def smoke_suite(sm: int | None) -> list[Layer]:
    dtypes = ("f32", "f16", "bf16") if (sm or 0) >= FIRST_WITH_BF16 else ("f32", "f16")
    layers = []
    for layer in load_suite(data_of("conv") / "smoke.toml"):
        convs = cast(list[Conv], layer.problems)
        layers += [
            Layer(f"{layer.name}-{dtype}-{layout}", [_variant(conv, dtype, layout) for conv in convs])
            for dtype in dtypes
            for layout in LAYOUTS
            if convs[0].groups == 1 or layout == _DEPTHWISE_LAYOUTS[dtype]
        ]
    return layers
