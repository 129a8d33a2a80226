"""cuDNN's names for legacy algorithms, engine knobs and math types. A name's position is its number."""

ALGORITHMS = {
    "fwd": (
        "IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM", "DIRECT", "FFT", "FFT_TILING", "WINOGRAD",
        "WINOGRAD_NONFUSED",
    ),
    "dgrad": ("0", "1", "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"),
    "wgrad": ("0", "1", "FFT", "3", "WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING"),
}  # fmt: skip
ALGORITHM_PREFIXES = {
    "fwd": "CUDNN_CONVOLUTION_FWD_ALGO_",
    "dgrad": "CUDNN_CONVOLUTION_BWD_DATA_ALGO_",
    "wgrad": "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_",
}
# The middle of the legacy calls' names: cudnnConvolutionForward, cudnnGetConvolutionForwardWorkspaceSize.
LEGACY_CALLS = {"fwd": "ConvolutionForward", "dgrad": "ConvolutionBackwardData", "wgrad": "ConvolutionBackwardFilter"}
# The graph API's descriptor for each pass, the prefix of its attributes, and their names for x, w and y.
GRAPH_OPERATIONS = {
    pass_: (f"OPERATION_CONVOLUTION_{descriptor}_DESCRIPTOR", f"OPERATION_CONVOLUTION_{attributes}", tensors)
    for pass_, descriptor, attributes, tensors in (
        ("fwd", "FORWARD", "FORWARD", ("X", "W", "Y")),
        ("dgrad", "BACKWARD_DATA", "BWD_DATA", ("DX", "W", "DY")),
        ("wgrad", "BACKWARD_FILTER", "BWD_FILTER", ("X", "DW", "DY")),
    )
}
# Operations as cudnn-frontend names them in plan tags and errata files.
FRONTEND_OPERATIONS = {"fwd": "ConvFwd", "dgrad": "ConvBwdData", "wgrad": "ConvBwdFilter"}

KNOB_PREFIX = "CUDNN_KNOB_TYPE_"
KNOBS = (
    "SPLIT_K", "SWIZZLE", "TILE_SIZE", "USE_TEX", "EDGE", "KBLOCK", "LDGA", "LDGB", "CHUNK_K", "SPLIT_H", "WINO_TILE",
    "MULTIPLY", "SPLIT_K_BUF", "TILEK", "STAGES", "REDUCTION_MODE", "CTA_SPLIT_K_MODE", "SPLIT_K_SLC", "IDX_MODE",
    "SLICED", "SPLIT_RS", "SINGLEBUFFER", "LDGC", "SPECFILT", "KERNEL_CFG", "WORKSPACE", "TILE_CGA", "TILE_CGA_M",
    "TILE_CGA_N", "BLOCK_SIZE", "OCCUPANCY", "ARRAY_SIZE_PER_THREAD", "NUM_C_PER_BLOCK", "SPLIT_COLS", "TILE_ROWS",
    "TILE_COLS", "LOAD_SIZE", "CTA_COUNT", "STREAM_K", "SPLIT_P_SLC", "TILE_M", "TILE_N", "WARP_SPEC_CFG", "SWAP_AB",
)  # fmt: skip

MATH_TYPES = {
    "default": "CUDNN_DEFAULT_MATH",
    "tensor-op": "CUDNN_TENSOR_OP_MATH",
    "allow-conversion": "CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION",
    "fma": "CUDNN_FMA_MATH",
}
MODES = {"convolution": "CUDNN_CONVOLUTION", "cross-correlation": "CUDNN_CROSS_CORRELATION"}

_NONDETERMINISTIC = {("dgrad", "0"), ("wgrad", "0"), ("wgrad", "3")}


def algorithm_name(pass_: str, number: int) -> str:
    names = ALGORITHMS[pass_]
    return names[number] if 0 <= number < len(names) else str(number)


def algorithm_notes(pass_: str, number: int) -> tuple[str, ...]:
    """For a legacy algorithm, the numerical notes that the graph API gives for an engine."""
    name = algorithm_name(pass_, number)
    notes = tuple(family for family in ("FFT", "WINOGRAD") if name.startswith(family))
    return (*notes, "NONDETERMINISTIC") if (pass_, name) in _NONDETERMINISTIC else notes


def knob_name(number: int) -> str:
    """Knobs that are newer than this table keep cudnn-frontend's spelling, k<number>."""
    return KNOBS[number] if 0 <= number < len(KNOBS) else f"k{number}"


def knob_number(name: str) -> int | None:
    name = name.upper().removeprefix(KNOB_PREFIX)
    if name in KNOBS:
        return KNOBS.index(name)
    digits = name.removeprefix("K")
    return int(digits) if digits.isdecimal() and len(digits) < 5 else None
