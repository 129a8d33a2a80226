"""The options that describe a convolution. Flags, suite keys and Python keywords all come from this table."""

from cudnndiag.core.dtypes import DTYPES, dtype_named
from cudnndiag.core.options import (
    INT32_MAX,
    INT64_MAX,
    Option,
    WantedError,
    byte_size,
    element_type,
    knob_choices,
    one_number,
    one_of,
    real_number,
    switch,
    whole_numbers,
    word_list,
)
from cudnndiag.core.tensor import LAYOUTS, Shape
from cudnndiag.ops.conv.conv import APIS, PASSES
from cudnndiag.ops.conv.names import MATH_TYPES, MODES


def _per_axis(value: object) -> Shape:
    return whole_numbers(value, INT32_MAX)


def _padding(value: object) -> Shape | str:
    word = str(value).strip().lower()
    if word in ("same", "valid"):
        return word if word == "same" else (0,)
    try:
        return _per_axis(value)
    except WantedError as wanted:
        raise WantedError(f"{wanted}, same or valid") from None


def _shape(value: object) -> Shape:
    numbers = whole_numbers(value, INT64_MAX)
    if not 3 <= len(numbers) <= 5:
        raise WantedError("3 to 5 numbers, for 1-D to 3-D")
    return numbers


def _scale_type(value: object) -> str:
    return one_of("f16", "f32", "f64")(dtype_named(str(value)))


def _passes(value: object) -> tuple[str, ...]:
    read = one_of(*PASSES, forward="fwd", fprop="fwd", bwd_data="dgrad", bwd_filter="wgrad")
    words = word_list(value) or [""]
    chosen = set(PASSES) if words == ["all"] else {read(word) for word in words}
    return tuple(name for name in PASSES if name in chosen)


_layout = one_of(
    *LAYOUTS, ncw="nchw", ncl="nchw", ncdhw="nchw", contiguous="nchw", channels_first="nchw",
    nwc="nhwc", nlc="nhwc", ndhwc="nhwc", channels_last="nhwc", channels_last_3d="nhwc",
)  # fmt: skip
_signed = one_number(-INT32_MAX)


OPTIONS = {
    "shape": Option(_shape, "32,64,56,56", "The input x as N,C,spatial, whatever the layout."),
    "filter": Option(_shape, "64,64,3,3", "The filter w as K,C/groups,spatial. Default: 3 wide, K=C."),
    "out-channels": Option(_signed, "128", "K, in place of --filter."),
    "kernel": Option(_per_axis, "3,3", "The filter's spatial size, in place of --filter."),
    "output-shape": Option(_shape, "32,64,54,54", "The output y. Default: from the formula."),
    "pad": Option(_padding, "1,1", "Padding: one number, one for each axis, same or valid. Default: 0."),
    "post-pad": Option(_per_axis, "0,1", "Padding after each axis. Default: as --pad."),
    "stride": Option(_per_axis, "2,2", "Default: 1."),
    "dilation": Option(_per_axis, "2,2", "Default: 1."),
    "groups": Option(_signed, "4", "Default: 1."),
    "dtype": Option(element_type, "f16", "The tensors' type. Default: f32.", tuple(DTYPES)),
    "filter-dtype": Option(element_type, "f16", "The filter's type, if it differs.", tuple(DTYPES)),
    "output-dtype": Option(element_type, "f32", "The output's type, if it differs.", tuple(DTYPES)),
    "compute": Option(
        element_type, "f32", "The type of the sums. Default: f32; f64 for f64; i32 for integers.", (*DTYPES,)
    ),
    "layout": Option(_layout, "nhwc", "Memory order, at any rank. Default: nchw.", LAYOUTS),
    "filter-layout": Option(_layout, "nhwc", "The filter's memory order, if it differs.", LAYOUTS),
    "output-layout": Option(_layout, "nhwc", "The output's memory order, if it differs.", LAYOUTS),
    "input-strides": Option(_shape, "4096,512,16,1", "The input's strides, in elements."),
    "filter-strides": Option(_shape, "72,9,3,1", "The filter's strides, in elements (graph API)."),
    "output-strides": Option(_shape, "4096,512,16,1", "The output's strides, in elements."),
    "pass": Option(_passes, "fwd,wgrad", "Any of fwd,dgrad,wgrad. Default: all three; fwd for integers.", PASSES, True),
    "transposed": Option(switch, "", "A transposed layer: --shape is its input, --filter is Cin,Cout/groups,spatial."),
    "output-pad": Option(_per_axis, "1,1", "A transposed layer's output padding."),
    "api": Option(one_of(*APIS, "both"), "graph", "legacy, graph or both. Default: both.", (*APIS, "both")),
    "algo": Option(str, "FFT", "Pin a legacy algorithm, by name or number."),
    "engine": Option(one_number(0), "28", "Pin a graph engine."),
    "knob": Option(knob_choices, "TILE_SIZE=2", "Set a knob of the pinned engine; repeatable.", repeatable=True),
    "mode": Option(one_of(*MODES), "convolution", "cross-correlation (default) or convolution.", tuple(MODES)),
    "math": Option(one_of(*MATH_TYPES), "fma", "default, tensor-op, allow-conversion or fma.", tuple(MATH_TYPES)),
    "deterministic": Option(switch, "", "Use only algorithms and engines that are deterministic."),
    "alpha": Option(real_number, "0.5", "Scales the convolution. Default: 1."),
    "beta": Option(real_number, "1", "Scales what the result held before. Default: 0."),
    "scale-type": Option(_scale_type, "f64", "The host type of alpha and beta (legacy API).", ("f16", "f32", "f64")),
    "bias": Option(switch, "", "Add a bias, and take its gradient."),
    "activation": Option(
        one_of("relu", "identity"), "relu", "relu or identity: make the fused call.", ("relu", "identity")
    ),
    "workspace": Option(byte_size, "16MiB", "The workspace that the caller passes."),
    "workspace-limit": Option(byte_size, "1GiB", "The most workspace that an algorithm may ask for."),
    "offset": Option(one_number(0, 1 << 20), "2", "Shift x's pointer by this many bytes."),
    "alignment": Option(one_number(0, 1 << 20), "16", "The alignment in bytes declared for x (graph API)."),
}
