"""What PyTorch refuses before it calls cuDNN: wrong channels, and tensors of two types or on two devices.

Each fix in data/messages.toml needs a field that is given only where that fix applies.
"""

import re
from collections.abc import Iterator

from cudnndiag.core.tensor import Shape
from cudnndiag.logs.numbers import numbers
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.pastes.common import LIST, pattern
from cudnndiag.logs.reader import Span

_CHANNELS = pattern(
    rf"Given (?:groups|(transposed))=(\d{{1,9}}), weight of size {LIST}, expected input ?{LIST}"
    r" to have (\d{1,18}) channels"
)
_TYPE = r"\(([\w.:\x20]{1,40})\)"
_TYPES = pattern(rf"Input type {_TYPE} and (weight|bias) type {_TYPE} should be the same")
_DEVICES = pattern(
    r"Expected all tensors to be on the same device, but (?:found at least two devices, ([\w:]{1,12}) and"
    r"|got \w{1,20} is on ([\w:]{1,12}), different from other tensors on) ([\w:]{1,12})!?"
    r" \(when checking [^)]{0,100}conv"
)
_DTYPES = {
    "bfloat16": "bfloat16", "half": "float16", "double": "float64", "float": "float32", "byte": "uint8",
    "unsigned char": "uint8", "char": "int8", "long": "int64", "short": "int16", "int": "int32", "bool": "bool",
}  # fmt: skip
_HALVES = ("float16", "bfloat16")


def read(text: str, observed: Observed) -> Iterator[Span]:
    for match in _TYPES.finditer(text):
        fields = _mismatch(match[1], match[3])
        observed.state("pytorch-mixed-types", match.span(), role=match[2], **fields)
    for match in _DEVICES.finditer(text):
        observed.state("pytorch-mixed-devices", match.span(), one=match[1] or match[2], other=match[3])
        yield match.span()
    for match in _CHANNELS.finditer(text):
        w, x = numbers(match[3]), numbers(match[4])
        if w and x and len(w) > 1 and len(x) > 1:
            observed.state("pytorch-channels", match.span(), **_channels(x, w, int(match[5]), bool(match[1])))


def _channels(x: Shape, w: Shape, expected: int, is_transposed: bool) -> dict[str, str]:
    fields = {"channels": str(x[1]), "expected": str(expected), "x": str(list(x)), "w": str(list(w))}
    axes = len(w) - 2
    if len(x) != len(w) or not 1 <= axes <= 3:
        return fields
    groups = 1 if is_transposed else expected // max(w[1], 1)
    if x[-1] == expected:
        return fields | {"order": ", ".join(map(str, (0, axes + 1, *range(1, axes + 1))))}
    # PyTorch takes an input with one axis too few for a single sample, and prints it with a batch of 1.
    if x[0] == 1 and expected == 1:
        fields["batch"] = str(x[1])
    if groups and x[1] % groups == 0:
        fields["layer"] = f"ConvTranspose{axes}d" if is_transposed else f"Conv{axes}d"
    else:
        fields["groups"] = str(groups)
    if is_transposed:
        fields["transposed"] = str(w[0])
    return fields


def _mismatch(of_input: str, of_layer: str) -> dict[str, str]:
    given, wanted = _dtype(of_input), _dtype(of_layer)
    places = _is_on_gpu(of_input), _is_on_gpu(of_layer)
    fields = {"input": of_input, "other": of_layer}
    if places == (False, True):
        fields["input_device"] = "CPU"
    elif places == (True, False):
        fields["layer_device"] = "CPU"
    if given and wanted and given != wanted:
        fields["wanted"] = wanted
        if places[0] == places[1]:
            fields |= {"input": given, "other": wanted}
        if {given, wanted} <= {"float32", *_HALVES}:
            fields["autocast"] = wanted if wanted in _HALVES else given
        if given in _HALVES:
            fields["convert"] = "half" if given == "float16" else given
    return fields


def _dtype(name: str) -> str | None:
    return next((dtype for word, dtype in _DTYPES.items() if word in name.lower()), None)


def _is_on_gpu(name: str) -> bool | None:
    """None where the name is only that of an element's type, or of another kind of device."""
    if "cuda" in name.lower():
        return True
    return False if re.fullmatch(r"torch\.\w{1,20}Tensor|CPU\w{1,30}", name) else None
