"""Alpha and beta that cuDNN reads otherwise than the caller meant."""

from collections.abc import Iterator

from cudnndiag.core.dtypes import scale_type_for
from cudnndiag.core.results.finding import Candidate, Finding
from cudnndiag.ops.conv.conv import RESULTS, Conv

_C_TYPES = {"f16": "half", "f32": "float", "f64": "double"}


def wrong_scale_type(conv: Conv) -> Iterator[Finding]:
    result = conv.tensor(RESULTS[conv.pass_]).dtype
    wanted = scale_type_for(result)
    if conv.scale_type in (None, wanted):
        return
    assert conv.scale_type is not None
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
