"""Sizes that were typed in another order than N,C,spatial."""

from collections.abc import Iterator

from cudnndiag.core.results.finding import Candidate, Finding
from cudnndiag.core.words import commas
from cudnndiag.ops.conv.conv import Conv

_IMAGE_CHANNELS = 4


def misordered(conv: Conv) -> Iterator[Finding]:
    """Sizes can agree by chance, so it is the cause only for what looks like an image, and otherwise a hint."""
    x, w = conv.x, conv.w
    if conv.transposed or len(x) != len(w) or min(x + w) <= 0 or len(x) < 4:
        return
    channels_last = (x[0], x[-1], *x[1:-1])
    if conv.well_formed:
        if x[-1] == 3 < 16 <= x[1] == x[2]:
            message = f"{commas(x)} looks typed channels-last, but is read as {x[1]} channels"
            details = [f"For {commas(channels_last)} stored that way: --shape {commas(channels_last)} --layout nhwc"]
            yield Finding("shape-order", message, details, severity="warning")
        return
    readings = [("in Julia's reversed order", x[::-1], w[::-1], "nchw", w[0] <= w[-1] and w[0] == w[1])]
    if x[-1] != x[-2]:
        filters = (w, (w[0], w[-1], *w[1:-1]), (w[-1], w[-2], *w[:-2]))
        readings += [("channels-last", channels_last, other, "nhwc", True) for other in filters]
    for order, new_x, new_w, layout, plausible in readings:
        fixed = conv.resized(x=new_x, w=new_w).laid_out(layout)
        if plausible and fixed.well_formed and fixed.inferred_groups == conv.groups and conv.y == conv.formula_y:
            summary = f"give the sizes as N,C,spatial: {commas(new_x)}, and the filter as {commas(new_w)}"
            call = "pass dimensions as N,C,spatial in every layout; the strides say how they are stored"
            permute = f"x = x.permute(0, {len(x) - 1}, {', '.join(map(str, range(1, len(x) - 1)))})"
            yield Finding(
                "shape-order",
                f"the sizes fit together if {commas(x)} was typed {order}",
                severity="error" if new_x[1] <= _IMAGE_CHANNELS < min(new_x[2:]) // 4 else "warning",
                candidates=[Candidate(summary, fixed, call, permute if layout == "nhwc" else None)],
            )
            return
