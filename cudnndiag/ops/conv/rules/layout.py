"""The order of axes, strides, layouts, alignment, and the size that 32-bit indices can reach."""

from collections.abc import Iterator

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.results.finding import Candidate, Finding
from cudnndiag.core.tensor import Tensor, packed_strides
from cudnndiag.core.words import commas
from cudnndiag.ops.conv.conv import PASS_NAMES, Conv, Fragment
from cudnndiag.ops.conv.rules.candidates import with_api, with_batch, with_layout

INDEX_LIMIT = 2**31
_IMAGE_CHANNELS = 4


def _named_tensors(conv: Conv | Fragment) -> dict[str, Tensor]:
    if isinstance(conv, Conv):
        names = ("the output", "the filter", "the input") if conv.transposed else ("x", "the filter", "y")
        return dict(zip(names, conv.tensors.values(), strict=True))
    given = {"a tensor": (conv.x, conv.x_strides), "the filter": (conv.w, None)}
    return {
        name: Tensor(shape, strides or packed_strides(shape, "nchw"), conv.dtype or "f32")
        for name, (shape, strides) in given.items()
        if shape
    }


def bad_strides(conv: Conv | Fragment) -> Iterator[Finding]:
    for name, tensor in _named_tensors(conv).items():
        axes = zip(tensor.shape, tensor.strides, strict=True)
        if any(stride < 0 or (stride == 0 and size > 1) for size, stride in axes):
            yield Finding(
                "bad-strides",
                f"{name} has the strides {commas(tensor.strides)}, and cuDNN needs every stride above 0",
                ["A stride of 0 comes from a broadcast or expanded view, and a negative one from a reversed view."],
                candidates=[with_layout(conv, conv.layout)] if isinstance(conv, Conv) else [],
            )


def too_large(conv: Conv | Fragment) -> Iterator[Finding]:
    name, tensor = max(_named_tensors(conv).items(), key=lambda item: item[1].span, default=("", None))
    if tensor is None or tensor.span < INDEX_LIMIT:
        return
    finding = Finding(
        "tensor-too-large",
        f"{name} spans {tensor.span:,} elements, and the legacy API stops at 2^31 = {INDEX_LIMIT:,}",
        [f"{name}  {list(tensor.shape)}"],
    )
    if isinstance(conv, Conv):
        finding.candidates.append(with_api(conv, "graph"))
        batch = (INDEX_LIMIT - 1) // max(conv.tensor("x").strides[0], conv.tensor("y").strides[0], 1)
        filters = (INDEX_LIMIT - 1) // max(conv.tensor("w").elements // conv.w[0], 1)
        if 0 < batch < conv.x[0]:
            finding.candidates.append(with_batch(conv, batch))
        elif 0 < filters < conv.w[0] and conv.inferred_groups == 1 and not conv.transposed:
            split = Candidate(
                f"compute at most {filters:,} output channels at a time",
                conv.resized(w=(filters, *conv.w[1:])),
                "split the filter along its first axis, and run each part",
                f"y = torch.cat([F.conv{len(conv.pad)}d(x, part, None, conv.stride, conv.padding, conv.dilation) "
                f"for part in conv.weight.split({filters})], dim=1); "
                f"y = y if conv.bias is None else y + conv.bias.view(-1{', 1' * len(conv.pad)})",
                replaces_call=True,
            )
            finding.candidates.append(split)
    yield finding


def misaligned(conv: Conv, api: str) -> Iterator[Finding]:
    element = DTYPES[conv.dtype].bytes
    declared = conv.alignment if api == "graph" else None
    aligned = Candidate(
        "align x's pointer",
        conv.but(offset=0),
        "copy x to a fresh allocation, which is aligned to 256 bytes",
        "x = x.clone()",
    )
    true = conv.true_alignment
    truthful = Candidate(
        f"declare the true alignment, {true} bytes",
        conv.but(alignment=true),
        f"set CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT of x to {true}",
    )
    if conv.offset % element:
        message = f"x's pointer is offset by {conv.offset}, which splits its {element}-byte elements"
        yield Finding("misaligned-pointer", message, candidates=[aligned])
    elif declared is not None and (declared == 0 or declared % element):
        message = f"x is declared aligned to {declared} bytes, which is no multiple of its {element}-byte elements"
        yield Finding("misaligned-pointer", message, candidates=[truthful])
    elif declared and conv.offset % declared:
        message = f"x is declared aligned to {declared} bytes, but its pointer is {conv.offset % declared} past that"
        yield Finding("misaligned-pointer", message, candidates=[truthful, aligned])


def legacy_layouts(conv: Conv) -> Iterator[Finding]:
    two_d = len(conv.x) <= 4
    if not conv.tensor("x").packed_as(conv.w_layout) and conv.layout != conv.w_layout:
        if conv.w_layout == "nhwc" or conv.pass_ == "dgrad" or (conv.pass_ == "wgrad" and two_d):
            yield Finding(
                "unsupported-layout",
                f"x is {conv.layout.upper()} and the filter {conv.w_layout.upper()}, which the legacy API does not mix",
                candidates=[with_layout(conv, conv.layout), with_api(conv, "graph")],
            )
    elif conv.dtype == "f64" and conv.w_layout == "nhwc" and not (two_d and conv.pass_ == "fwd"):
        yield Finding(
            "unsupported-layout",
            f"the legacy API has no {len(conv.pad)}-D NHWC {PASS_NAMES[conv.pass_]} in f64",
            candidates=[with_layout(conv, "nchw"), with_api(conv, "graph")],
        )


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
