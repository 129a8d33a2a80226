"""The limits of single algorithms, which cuDNN mostly leaves unexplained, and settings that rule engines out."""

from collections.abc import Callable, Iterator

from cudnndiag.core.cudnn.engine_names import algorithm_name
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.core.results.finding import Candidate, Finding, with_heuristics
from cudnndiag.core.words import commas
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.rules.alternatives import TF32_IN_PYTORCH
from cudnndiag.ops.conv.rules.dtype import is_true_half

# A limit gives what the algorithm needs where the convolution breaks it, and nothing otherwise.
Limit = Callable[[Conv], str | None]
_LAST_WITH_FUSED_WINOGRAD = 89


def _two_d(conv: Conv) -> str | None:
    return "2 spatial axes, not 3" if len(conv.x) > 4 else None


def _unstrided(conv: Conv) -> str | None:
    return f"stride 1, not {commas(conv.stride)}" if max(conv.stride) > 1 else None


def _undilated(conv: Conv) -> str | None:
    dilated = any(dilation > 1 and size > 1 for dilation, size in zip(conv.dilation, conv.kernel, strict=True))
    return f"dilation 1, not {commas(conv.dilation)}" if dilated else None


def _undilated_in_2d(conv: Conv) -> str | None:
    return f"dilation 1 in 2-D, not {commas(conv.dilation)}" if len(conv.x) < 5 and max(conv.dilation) > 1 else None


def _stride_up_to_2(conv: Conv) -> str | None:
    return f"stride 1 or 2, not {commas(conv.stride)}" if max(conv.stride) > 2 else None


def _no_true_half_data_gradient(conv: Conv) -> str | None:
    return _no_true_half(conv) if conv.pass_ == "dgrad" else None


def _channels_first(conv: Conv) -> str | None:
    return "NCHW, not NHWC" if conv.w_layout == "nhwc" else None


def _channels_first_in_3d(conv: Conv) -> str | None:
    return "NCHW in 3-D, not NHWC" if len(conv.x) > 4 and conv.w_layout == "nhwc" else None


def _small_pad(conv: Conv) -> str | None:
    wide = any(pad >= size for pad, size in zip(conv.pad, conv.kernel, strict=True))
    return f"padding smaller than the filter, not {commas(conv.pad)} for {commas(conv.kernel)}" if wide else None


def _no_true_half(conv: Conv) -> str | None:
    return "f32 compute, not f16" if is_true_half(conv) else None


def _no_true_half_in_3d(conv: Conv) -> str | None:
    return _no_true_half(conv) if len(conv.x) > 4 else None


def _types(*allowed: str) -> Limit:
    return lambda conv: None if conv.dtype in allowed else f"{' or '.join(allowed)} tensors, not {conv.dtype}"


def _square(*sizes: int) -> Limit:
    wanted = " or ".join(f"{size}x{size}" for size in sizes)
    return lambda conv: (
        None
        if conv.kernel in [(size, size) for size in sizes]
        else f"a {wanted} filter, not {'x'.join(map(str, conv.kernel))}"
    )


def _at_most_256(conv: Conv) -> str | None:
    padded = [size + 2 * pad for size, pad in zip(conv.x[2:], conv.pad, strict=True)]
    return f"a padded input of at most 256x256, not {'x'.join(map(str, padded))}" if max(padded) > 256 else None


_FOURIER = (_undilated, _channels_first, _small_pad, _no_true_half)
_FLOATS = _types("f16", "bf16", "f32", "f64")
_LIMITS: dict[tuple[str, str] | str, tuple[Limit, ...]] = {
    "IMPLICIT_GEMM": (_channels_first_in_3d,),
    "GEMM": (_two_d, _channels_first, _no_true_half, _FLOATS),
    "FFT": (_two_d, _unstrided, *_FOURIER, _types("f16", "f32"), _at_most_256),
    "FFT_TILING": (_stride_up_to_2, *_FOURIER, _types("f16", "f32", "f64")),
    "WINOGRAD": (_square(3), _unstrided, _undilated, _no_true_half, _types("f16", "f32")),
    "WINOGRAD_NONFUSED": (
        _square(3, 5),
        _unstrided,
        _undilated,
        _channels_first,
        _no_true_half_data_gradient,
        _types("f16", "bf16", "f32"),
    ),
    ("dgrad", "0"): (_channels_first_in_3d, _no_true_half_in_3d),
    ("wgrad", "0"): (_channels_first_in_3d, _no_true_half),
    ("wgrad", "3"): (_channels_first, _undilated_in_2d, _no_true_half),
}


def limits(conv: Conv, sm: int | None) -> Iterator[Finding]:
    if conv.algo is None:
        return
    name = algorithm_name(conv.pass_, conv.algo)
    label = Attempt("legacy", "refused", conv.algo).label(conv.pass_)
    broken = [need for limit in _LIMITS.get((conv.pass_, name), _LIMITS.get(name, ())) if (need := limit(conv))]
    if name == "WINOGRAD" and sm is not None and sm > _LAST_WITH_FUSED_WINOGRAD:
        broken.append(f"a GPU before sm90, not sm{sm}")
    if conv.activation == "identity" and name != "IMPLICIT_PRECOMP_GEMM":
        broken.append("an activation other than the identity")
    if name == "DIRECT" or (conv.pass_, name) == ("wgrad", "WINOGRAD"):
        message = f"{label} has a name in cuDNN, but no implementation"
    elif broken:
        message = f"{label} needs {'; and '.join(broken)}"
    else:
        return
    yield Finding("algorithm-limits", message, candidates=[with_heuristics(conv)])


def relaxations(conv: Conv) -> list[Candidate]:
    return [
        Candidate(
            "allow results that vary in their last digits",
            conv.but(deterministic=False),
            "accept algorithms that are not deterministic",
            "torch.backends.cudnn.deterministic = False",
        ),
        Candidate("allow tensor cores", conv.but(math="default"), "use CUDNN_DEFAULT_MATH", TF32_IN_PYTORCH),
    ]
