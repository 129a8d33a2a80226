"""The names of a convolution's passes and settings, in cuDNN's two APIs and in cudnn-frontend."""

from cudnndiag.core.cudnn.engine_names import algorithm_name

ALGORITHM_PREFIXES = {
    "fwd": "CUDNN_CONVOLUTION_FWD_ALGO_",
    "dgrad": "CUDNN_CONVOLUTION_BWD_DATA_ALGO_",
    "wgrad": "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_",
}
# The middle of the legacy calls' names: cudnnConvolutionForward, cudnnGetConvolutionForwardWorkspaceSize.
LEGACY_CALLS = {"fwd": "ConvolutionForward", "dgrad": "ConvolutionBackwardData", "wgrad": "ConvolutionBackwardFilter"}
# Operations as cudnn-frontend names them in plan tags and errata files.
FRONTEND_OPERATIONS = {"fwd": "ConvFwd", "dgrad": "ConvBwdData", "wgrad": "ConvBwdFilter"}

MATH_TYPES = {
    "default": "CUDNN_DEFAULT_MATH",
    "tensor-op": "CUDNN_TENSOR_OP_MATH",
    "allow-conversion": "CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION",
    "fma": "CUDNN_FMA_MATH",
}
MODES = {"convolution": "CUDNN_CONVOLUTION", "cross-correlation": "CUDNN_CROSS_CORRELATION"}

_NONDETERMINISTIC = {("dgrad", "0"), ("wgrad", "0"), ("wgrad", "3")}


def algorithm_notes(pass_: str, number: int) -> tuple[str, ...]:
    """For a legacy algorithm, the numerical notes that the graph API gives for an engine."""
    name = algorithm_name(pass_, number)
    notes = tuple(family for family in ("FFT", "WINOGRAD") if name.startswith(family))
    return (*notes, "NONDETERMINISTIC") if (pass_, name) in _NONDETERMINISTIC else notes
