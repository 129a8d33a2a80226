"""The options that describe a convolution. Flags, suite keys and Python keywords all come from this one table."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cudnndiag.model.algorithms import KNOBS, MATH_TYPES, MODES, knob_name, knob_number
from cudnndiag.model.conv import APIS, PASSES, Knobs
from cudnndiag.model.dtypes import DTYPES, dtype_named
from cudnndiag.model.errors import InputError, did_you_mean
from cudnndiag.model.tensor import LAYOUTS, Shape
from cudnndiag.model.words import listing, shorten

_INT32 = 2**31 - 1
_INT64 = 2**63 - 1


class _WantedError(ValueError):
    """A reader's complaint: what it wanted in place of the value."""


def _numbers(value: object, largest: int) -> Shape:
    if isinstance(value, str):
        words: list[object] = list(re.split(r"\s*[,x]\s*|\s+", value.strip().strip("[]()").strip(" ,")))
    else:
        words = list(value) if isinstance(value, list | tuple) else [value]
    if not words or not all(re.fullmatch(r"[-+]?[0-9]{1,30}", str(word)) for word in words):
        raise _WantedError("whole numbers")
    numbers = tuple(int(str(word)) for word in words)
    if max(map(abs, numbers)) > largest:
        raise _WantedError(f"numbers up to {largest:,}, which is all that cuDNN can be given")
    return numbers


def _per_axis(value: object) -> Shape:
    return _numbers(value, _INT32)


def _shape(value: object) -> Shape:
    numbers = _numbers(value, _INT64)
    if not 3 <= len(numbers) <= 5:
        raise _WantedError("3 to 5 numbers, for 1-D to 3-D")
    return numbers


def _whole(lowest: int, highest: int = _INT32) -> Callable[[object], int]:
    def read(value: object) -> int:
        number, *others = _numbers(value, _INT32)
        if others or not lowest <= number <= highest:
            raise _WantedError("one whole number" + (f" from {lowest} to {highest:,}" if lowest >= 0 else ""))
        return number

    return read


def _real(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not abs(number) < 3.4e38:
        raise _WantedError("a finite number")
    return number


def _size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,19})(\.[0-9]+)?\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise _WantedError("a size in bytes, KiB, MiB or GiB")
    scale: int = 1024 ** " kmgt".index(match[3] or " ")
    return min(int(match[1]) * scale + int(float(match[2] or 0) * scale), _INT64)


def _one_of(*choices: str, **spellings: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = str(value).strip().lower().replace("_", "-")
        word = spellings.get(word.replace("-", "_"), word)
        if word not in choices:
            raise _WantedError(listing(choices, "or"))
        return word

    return read


def _dtype(value: object) -> str:
    name = dtype_named(str(value))
    if name is None:
        raise _WantedError(listing(DTYPES, "or"))
    return name


def _scale_type(value: object) -> str:
    return _one_of("f16", "f32", "f64")(dtype_named(str(value)))


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise _WantedError("true or false")
    return value


def _words(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [word.strip() for item in items for word in str(item).split(",")]


def _passes(value: object) -> tuple[str, ...]:
    read = _one_of(*PASSES, forward="fwd", fprop="fwd", bwd_data="dgrad", bwd_filter="wgrad")
    words = _words(value) or [""]
    chosen = set(PASSES) if words == ["all"] else {read(word) for word in words}
    return tuple(name for name in PASSES if name in chosen)


def _knobs(value: object) -> Knobs:
    words = [f"{name}={choice}" for name, choice in value.items()] if isinstance(value, Mapping) else _words(value)
    chosen = {}
    for word in words:
        name, _, choice = word.partition("=")
        number = knob_number(name.strip())
        if number is None or not re.fullmatch(r"-?[0-9]{1,18}", choice.strip()):
            hint = did_you_mean(name, KNOBS) if number is None else ""
            raise _WantedError("a knob's name or number, '=' and a whole number" + (hint and f" ({hint.strip()})"))
        chosen[number] = int(choice)
    return tuple((knob_name(number), choice) for number, choice in sorted(chosen.items()))


_layout = _one_of(
    *LAYOUTS, ncw="nchw", ncl="nchw", ncdhw="nchw", contiguous="nchw", channels_first="nchw",
    nwc="nhwc", nlc="nhwc", ndhwc="nhwc", channels_last="nhwc", channels_last_3d="nhwc",
)  # fmt: skip
_signed = _whole(-_INT32)


class Option(NamedTuple):
    read: Callable[[object], Any]
    example: str  # empty for a switch
    help: str
    choices: tuple[str, ...] = ()


OPTIONS = {
    "shape": Option(_shape, "32,64,56,56", "The input x as N,C,spatial, whatever the layout."),
    "filter": Option(_shape, "64,64,3,3", "The filter w as K,C/groups,spatial. Default: 3 wide, K=C."),
    "out-channels": Option(_signed, "128", "K, in place of --filter."),
    "kernel": Option(_per_axis, "3,3", "The filter's spatial size, in place of --filter."),
    "output-shape": Option(_shape, "32,64,54,54", "The output y. Default: from the formula."),
    "pad": Option(_per_axis, "1,1", "Padding; one number serves every axis. Default: 0."),
    "post-pad": Option(_per_axis, "0,1", "Padding after each axis. Default: as --pad."),
    "stride": Option(_per_axis, "2,2", "Default: 1."),
    "dilation": Option(_per_axis, "2,2", "Default: 1."),
    "groups": Option(_signed, "4", "Default: 1."),
    "dtype": Option(_dtype, "f16", "The tensors' type. Default: f32.", tuple(DTYPES)),
    "filter-dtype": Option(_dtype, "f16", "The filter's type, if it differs.", tuple(DTYPES)),
    "output-dtype": Option(_dtype, "f32", "The output's type, if it differs.", tuple(DTYPES)),
    "compute": Option(_dtype, "f32", "The type of the sums. Default: f32; f64 for f64; i32 for integers.", (*DTYPES,)),
    "layout": Option(_layout, "nhwc", "Memory order, at any rank. Default: nchw.", LAYOUTS),
    "filter-layout": Option(_layout, "nhwc", "The filter's memory order, if it differs.", LAYOUTS),
    "output-layout": Option(_layout, "nhwc", "The output's memory order, if it differs.", LAYOUTS),
    "input-strides": Option(_shape, "4096,512,16,1", "The input's strides, in elements."),
    "filter-strides": Option(_shape, "72,9,3,1", "The filter's strides, in elements (graph API)."),
    "output-strides": Option(_shape, "4096,512,16,1", "The output's strides, in elements."),
    "pass": Option(_passes, "fwd,wgrad", "Any of fwd,dgrad,wgrad. Default: all three; fwd for integers.", PASSES),
    "transposed": Option(_switch, "", "A transposed layer: --shape is its input, --filter is Cin,Cout/groups,spatial."),
    "output-pad": Option(_per_axis, "1,1", "A transposed layer's output padding."),
    "api": Option(_one_of(*APIS, "both"), "graph", "legacy, graph or both. Default: both.", (*APIS, "both")),
    "algo": Option(str, "FFT", "Pin a legacy algorithm, by name or number."),
    "engine": Option(_whole(0), "28", "Pin a graph engine."),
    "knob": Option(_knobs, "TILE_SIZE=2", "Set a knob of the pinned engine; repeatable."),
    "mode": Option(_one_of(*MODES), "convolution", "cross-correlation (default) or convolution.", tuple(MODES)),
    "math": Option(_one_of(*MATH_TYPES), "fma", "default, tensor-op, allow-conversion or fma.", tuple(MATH_TYPES)),
    "deterministic": Option(_switch, "", "Use only algorithms and engines that are deterministic."),
    "alpha": Option(_real, "0.5", "Scales the convolution. Default: 1."),
    "beta": Option(_real, "1", "Scales what the result held before. Default: 0."),
    "scale-type": Option(_scale_type, "f64", "The host type of alpha and beta (legacy API).", ("f16", "f32", "f64")),
    "bias": Option(_switch, "", "Add a bias, and take its gradient."),
    "activation": Option(
        _one_of("relu", "identity"), "relu", "relu or identity: make the fused call.", ("relu", "identity")
    ),
    "workspace": Option(_size, "16MiB", "The workspace that the caller passes."),
    "workspace-limit": Option(_size, "1GiB", "The most workspace that an algorithm may ask for."),
    "offset": Option(_whole(0, 1 << 20), "2", "Shift x's pointer by this many bytes."),
    "alignment": Option(_whole(0, 1 << 20), "16", "The alignment in bytes declared for x (graph API)."),
}


def read_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Check and convert options. None means not given, and `_` may stand for `-` in a name."""
    values = {}
    for key, value in given.items():
        name = key.replace("_", "-").rstrip("-")
        if name not in OPTIONS:
            raise InputError(f"there is no option {shorten(key, 60)!r}.{did_you_mean(name, OPTIONS)}")
        if name in values:
            raise InputError(f"{name} is given twice.")
        if value is None:
            continue
        try:
            values[name] = OPTIONS[name].read(value)
        except _WantedError as wanted:
            example = f"--{name} {OPTIONS[name].example}".strip()
            shown = shorten(repr(value), 60)
            raise InputError(f"--{name} takes {wanted}, not {shown} (example: {example}).") from None
    return values
