"""Which types cuDNN combines, and alpha and beta that it reads as another type than the caller meant."""

from collections.abc import Iterator

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.dtypes import DTYPES, FIRST_WITH_BF16, default_compute, scale_type_for
from cudnndiag.core.results.finding import Candidate, Finding
from cudnndiag.core.words import commas, listing
from cudnndiag.ops.conv.conv import PASS_NAMES, RESULTS, Conv
from cudnndiag.ops.conv.names import algorithm_notes
from cudnndiag.ops.conv.rules.candidates import relayered, with_api, with_compute, with_dtype, with_layout

_COMPUTE_TYPES = {"f16": ("f32", "f16"), "bf16": ("f32",), "f32": ("f32",), "f64": ("f64",), "i8": ("i32",)}
_C_TYPES = {"f16": "half", "f32": "float", "f64": "double"}


def is_true_half(conv: Conv) -> bool:
    return conv.dtype == conv.w_dtype == conv.y_dtype == conv.compute == "f16"


def _is_int8(conv: Conv) -> bool:
    """8-bit inputs, with the filter and outputs that go with them."""
    return conv.dtype in ("i8", "u8") and conv.w_dtype == "i8" and conv.y_dtype in ("i8", "f32")


def may_need_runtime_engine(conv: Conv) -> bool:
    """Mixed types that a runtime-compiled engine is known to take, on some shapes."""
    operands = {tensor.dtype for name, tensor in conv.tensors.items() if name != RESULTS[conv.pass_]}
    result = conv.tensor(RESULTS[conv.pass_]).dtype
    widens = conv.pass_ == "fwd" and operands in ({"f16"}, {"bf16"}) and result == "f32"
    narrows = conv.pass_ == "wgrad" and operands == {"f32"} and result in ("f16", "bf16")
    return conv.compute == "f32" and (widens or narrows)


def unsupported(conv: Conv, api: str, sm: int | None) -> Iterator[Finding]:
    types = (conv.dtype, conv.w_dtype, conv.y_dtype)
    if len(set(types)) > 1 and not _is_int8(conv):
        yield _mixed(conv)
    elif conv.dtype not in _COMPUTE_TYPES and not _is_int8(conv):
        yield Finding(
            "unsupported-type",
            f"cuDNN has no convolution on {conv.dtype} tensors",
            ["It takes f16, bf16, f32 and f64, and i8 for the forward pass."],
            candidates=[with_dtype(conv, "f32"), with_dtype(conv, "f64")],
        )
    elif conv.compute not in _COMPUTE_TYPES[conv.w_dtype]:
        allowed = _COMPUTE_TYPES[conv.w_dtype]
        yield Finding(
            "compute-type",
            f"{conv.dtype} tensors are computed in {listing(allowed, 'or')}, not in {conv.compute}",
            candidates=[with_compute(conv, allowed[0])],
        )
    elif "bf16" in types and sm is not None and sm < FIRST_WITH_BF16:
        yield Finding(
            "bf16-architecture",
            f"bf16 needs a GPU of sm{FIRST_WITH_BF16} or later, and this one is sm{sm}",
            candidates=[with_dtype(conv, "f16"), with_dtype(conv, "f32")],
        )
    elif conv.bias and conv.pass_ == "wgrad" and conv.dtype == "bf16":
        own_sum = Candidate("sum the bias gradient yourself", conv.but(bias=False), "sum dy over all but its channels")
        message = "cudnnConvolutionBackwardBias takes f16, f32 and f64, not bf16"
        yield Finding("unsupported-type", message, candidates=[own_sum, with_dtype(conv, "f32")])
    elif _is_int8(conv):
        yield from _int8(conv, api)
    elif api == "legacy" and is_true_half(conv) and not _legacy_has_true_half(conv.lifted()):
        yield Finding(
            "true-half",
            f"the legacy API has no {len(conv.pad)}-D {conv.layout.upper()} {PASS_NAMES[conv.pass_]} with f16 compute",
            candidates=[with_compute(conv, "f32"), with_api(conv, "graph")],
        )


def _legacy_has_true_half(conv: Conv) -> bool:
    if conv.pass_ == "wgrad":
        return conv.w_layout == ("nchw" if len(conv.x) == 4 else "nhwc")
    return conv.pass_ == "dgrad" or len(conv.x) == 4


def refused_by_old_versions(conv: Conv, version: str | None) -> Iterator[Finding]:
    """For the legacy API. Seen on 8.2.0, where WINOGRAD_NONFUSED took it; no 9.x is known to refuse it."""
    old = version is not None and version_tuple(version) < (9,)
    winograd = conv.algo is not None and "WINOGRAD" in algorithm_notes(conv.pass_, conv.algo)
    if old and is_true_half(conv) and conv.pass_ == "wgrad" and not winograd:
        yield Finding(
            "true-half",
            f"cuDNN {version} refuses this filter gradient with the compute type f16 (TRUE_HALF)",
            [
                "The tensors can stay f16: only the type in the convolution descriptor has to change.",
                "cuDNN 8.2.0 is known to refuse this, and 9.14.0 runs it. NVIDIA advises f32 compute in any version.",
            ],
            candidates=[with_compute(conv, "f32")],
        )


def _mixed(conv: Conv) -> Finding:
    source, result = (conv.y_dtype, conv.dtype) if conv.transposed else (conv.dtype, conv.y_dtype)
    choices = [name for name in dict.fromkeys((source, conv.w_dtype, result)) if not DTYPES[name].integer] or ["f32"]
    return Finding(
        "mixed-types",
        f"the tensors differ in type: the input is {source}, the filter {conv.w_dtype} and the output {result}",
        candidates=[with_dtype(conv, name) for name in choices],
    )


def _int8(conv: Conv, api: str) -> Iterator[Finding]:
    if conv.pass_ != "fwd":
        message = "int8 has only cuDNN's forward pass: no gradient, and so no transposed layer"
        yield Finding("int8-rules", message, candidates=[with_dtype(conv, "f16"), with_dtype(conv, "f32")])
        return
    if api != "legacy":
        return
    broken, candidates = [], [with_api(conv, "graph")]
    if {conv.layout, conv.w_layout, conv.y_layout} != {"nhwc"}:
        broken.append("NHWC tensors, not NCHW")
        candidates.append(with_layout(conv, "nhwc"))
    if conv.x[1] % 4 or conv.w[0] % 4:
        broken.append(f"channel counts that are multiples of 4, not {conv.x[1]} in and {conv.w[0]} out")
        if conv.inferred_groups == 1:
            channels, filters = (-(-count // 4) * 4 for count in (conv.x[1], conv.w[0]))
            padded = relayered(conv, (conv.x[0], channels, *conv.x[2:]), w=(filters, channels, *conv.w[2:]))
            summary = f"pad the channels with zeros, to {channels} in and {filters} out"
            candidates.append(Candidate(summary, padded, f"describe the filter as {list(padded.w)}"))
    if len(conv.x) > 4:
        broken.append("2 spatial axes, not 3")
    if max(conv.dilation) > 1:
        broken.append(f"dilation 1, not {commas(conv.dilation)}")
    if broken:
        yield Finding("int8-rules", f"int8 in the legacy API needs {'; and '.join(broken)}", candidates=candidates)


def true_half(conv: Conv) -> Iterator[Finding]:
    if not is_true_half(conv):
        return
    yield Finding(
        "true-half",
        "the sums are kept in f16 (TRUE_HALF)",
        [
            "f16 holds whole numbers only up to 2,048 and overflows at 65,504, so long sums lose their small terms.",
            "For the filter gradient NVIDIA advises f32 compute, and older cuDNN refused f16 (BAD_PARAM on 8.2.0).",
        ],
        severity="warning",
        candidates=[with_compute(conv, default_compute(conv.dtype))],
    )


def wrong_scale_type(conv: Conv) -> Iterator[Finding]:
    result = conv.tensor(RESULTS[conv.pass_]).dtype
    wanted = scale_type_for(result)
    if conv.scale_type is None or conv.scale_type == wanted:
        return
    yield Finding(
        "scale-type",
        f"alpha and beta are passed as {_C_TYPES[conv.scale_type]}, "
        f"but for {result} tensors cuDNN reads a {_C_TYPES[wanted]}",
        ["cuDNN cannot tell, so it returns SUCCESS and scales by what the bytes happen to mean: 1.0 becomes about 0."],
        candidates=[
            Candidate(
                f"pass alpha and beta as {_C_TYPES[wanted]}",
                conv.but(scale_type=wanted),
                f"{_C_TYPES[wanted]} alpha = {conv.alpha:g}, beta = {conv.beta:g};",
            )
        ],
    )


def zero_alpha(conv: Conv) -> Iterator[Finding]:
    """For a log, which shows the value that cuDNN read and not the type in which it was passed."""
    if conv.alpha != 0:
        return
    wanted = _C_TYPES[scale_type_for(conv.tensor(RESULTS[conv.pass_]).dtype)]
    yield Finding(
        "zero-alpha",
        "alpha is logged as 0, so the convolution adds nothing to the result",
        [f"A 1.0 passed in another host type than {wanted} is read as this value. cuDNN still returns SUCCESS."],
        severity="warning" if conv.beta else "error",
        candidates=[Candidate(f"pass alpha and beta as {wanted}", conv.but(alpha=1.0), f"{wanted} alpha = 1;")],
    )
