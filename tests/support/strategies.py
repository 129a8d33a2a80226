"""Random layers, as the options that describe them."""

from hypothesis import assume
from hypothesis import strategies as st

from cudnndiag.core.tensor import packed_strides
from cudnndiag.ops.conv.describe import describe


@st.composite
def small_convs(draw, least_axes=1, dtypes=("f16", "bf16", "f32", "f64", "i8"), apis=("both",)):
    def each_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))

    axes, groups, api = (
        draw(st.integers(least_axes, 3)),
        draw(st.sampled_from([1, 1, 2, 3])),
        draw(st.sampled_from(apis)),
    )
    shape = [draw(st.integers(1, 3)), groups * draw(st.integers(1, 10)), *each_axis(2, 7)]
    layout = draw(st.sampled_from(["nchw", "nhwc"]))
    options = {
        "shape": shape,
        "out-channels": groups * draw(st.integers(1, 10)),
        "kernel": each_axis(1, 3),
        "pad": each_axis(0, 2),
        "stride": each_axis(1, 3),
        "dilation": each_axis(1, 2),
        "groups": groups,
        "dtype": draw(st.sampled_from(dtypes)),
        "layout": layout,
        "pass": draw(st.sampled_from(["fwd", "dgrad", "wgrad"])),
        "mode": draw(st.sampled_from(["cross-correlation", "convolution"])),
        "alpha": draw(st.sampled_from([1, 1, -1, 0.5])),
        "beta": draw(st.sampled_from([0, 0, 1])),
        "api": api,
    }
    extra = draw(st.sampled_from(["", "", "bias", "relu", "gaps", "uneven", "offset", "output-layout"]))
    options |= {
        "bias": {"bias": True},
        "relu": {"activation": "relu"},
        "gaps": {"input-strides": packed_strides(tuple(size + 1 for size in shape), layout)},
        "uneven": {"post-pad": each_axis(0, 2)} if api != "legacy" else {},
        "offset": {"offset": 8},
        "output-layout": {"output-layout": "nhwc"},
    }.get(extra, {})
    (conv,) = describe(options)
    assume(conv.well_formed)
    return conv
