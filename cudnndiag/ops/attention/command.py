"""The flags that describe an attention, to passes and back. Suite keys and Python keywords are the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.core.errors import InputError
from cudnndiag.core.options import (
    INT32_MAX,
    INT64_MAX,
    Option,
    Syntax,
    WantedError,
    knob_choices,
    one_number,
    one_of,
    read_options,
    real_number,
    some_of,
    switch,
    whole_numbers,
)
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import commas
from cudnndiag.ops.attention.attention import LAYOUTS, MASKS, PASSES, TYPES, Attention, dense_strides


def _four(lowest: int) -> Callable[[object], Shape]:
    def read(value: object) -> Shape:
        numbers = whole_numbers(value, INT32_MAX if lowest else INT64_MAX)
        if len(numbers) != 4 or min(numbers) < lowest:
            raise WantedError(f"four numbers of at least {lowest}")
        return numbers

    return read


def _lengths(value: object) -> Shape:
    numbers = whole_numbers(value, INT32_MAX)
    if min(numbers) < 0:
        raise WantedError("one length of at least 0 for each batch item")
    return numbers


def _probability(value: object) -> float:
    if not 0 <= (number := real_number(value)) < 1:
        raise WantedError("a probability of at least 0 and below 1")
    return number


def _type(value: object) -> str:
    return one_of(*TYPES)(dtype_named(str(value)))


_passes = some_of(*PASSES, forward="fwd", backward="bwd")
OPTIONS = {
    "shape": Option(_four(1), "4,16,2048,128", "The queries: batch, heads, length and head size."),
    "kv-heads": Option(one_number(1), "4", "The heads of the keys and values. Default: as the queries."),
    "kv-length": Option(one_number(1), "512", "The length of the keys and values. Default: as the queries."),
    "value-dim": Option(one_number(1), "64", "The head size of the values. Default: as the queries."),
    "dtype": Option(_type, "f16", "The tensors' type. Default: bf16.", TYPES),
    "layout": Option(one_of(*LAYOUTS), "bhsd", "The order in memory, bshd or bhsd. Default: bshd.", LAYOUTS),
    "mask": Option(one_of(*MASKS), "causal", "none (default), causal or causal-bottom-right.", MASKS),
    "window": Option(one_number(1), "256", "A query sees only the keys after its diagonal minus this number."),
    "bias-shape": Option(_four(1), "4,1,2048,2048", "An additive bias or mask: batch, heads, queries and keys."),
    "bias-strides": Option(_four(0), "2048,0,0,1", "The bias's strides, in elements."),
    "bias-offset": Option(one_number(0, 1 << 20), "2", "Shift the bias's pointer by this many bytes."),
    "query-lengths": Option(_lengths, "2048,1500", "A padded batch: the number of queries of each item."),
    "kv-lengths": Option(_lengths, "2048,1500", "A padded batch: the number of keys of each item."),
    "scale": Option(real_number, "0.125", "Scales the scores. Default: the head size to the power of -0.5."),
    "dropout": Option(_probability, "0.1", "The probability of dropping a weight. Default: 0."),
    "deterministic": Option(switch, "", "Use the deterministic backward pass."),
    "pass": Option(_passes, "fwd", "fwd, bwd or both. Default: both. fwd alone is inference.", PASSES, True),
    "stats": Option(switch, "", "With --pass fwd: keep the softmax's statistics, as training does."),
    "engine": Option(one_number(0), "1", "Pin an engine."),
    "knob": Option(knob_choices, "KERNEL_CFG=7", "Set a knob of the pinned engine; repeatable.", repeatable=True),
}
# Options that are a field of Attention as they stand.
_PLAIN = (
    "dtype", "layout", "mask", "window", "bias-strides", "bias-offset", "query-lengths", "kv-lengths", "scale",
    "dropout", "deterministic", "engine",
)  # fmt: skip


def describe(given: Mapping[str, object]) -> list[Attention]:
    """One for each pass. Contradictory options raise `InputError`; sizes that cuDNN does not take do not."""
    options = read_options(given, OPTIONS)
    _check_combination(options)
    batch, heads, length, size = q = options["shape"]
    k = (batch, options.get("kv-heads", heads), options.get("kv-length", length), size)
    if options.keys() & {"query-lengths", "kv-lengths"}:
        options = {"query-lengths": (length,) * batch, "kv-lengths": (k[2],) * batch} | options
    if "bias-shape" in options and options.get("bias-strides") == dense_strides(options["bias-shape"]):
        del options["bias-strides"]
    layer = Attention(
        q,
        k,
        (*k[:3], options.get("value-dim", size)),
        bias=options.get("bias-shape"),
        knobs=options.get("knob", ()),
        **{name.replace("-", "_"): options[name] for name in _PLAIN if name in options},
    )
    passes = options.get("pass", PASSES)
    trains = "bwd" in passes or options.get("stats", False)
    return [layer.but(pass_=name, stats=trains and name == "fwd") for name in passes]


def _check_combination(options: dict[str, Any]) -> None:
    if "shape" not in options:
        raise InputError("an attention needs --shape (example: --shape 4,16,2048,128).")
    for name in ("bias-strides", "bias-offset"):
        if name in options and "bias-shape" not in options:
            raise InputError(f"--{name} needs the bias that it belongs to (example: --bias-shape 1,1,128,128).")
    for name in ("query-lengths", "kv-lengths"):
        if name in options and len(options[name]) != options["shape"][0]:
            raise InputError(f"--{name} takes one length for each of the {options['shape'][0]:,} batch items.")
    if options.get("knob") and "engine" not in options:
        raise InputError("--knob needs the engine that it belongs to (example: --engine 1 --knob KERNEL_CFG=7).")


def options_of(passes: Sequence[Attention]) -> dict[str, Any]:
    layer = passes[0]
    names = tuple(name for name in PASSES if any(each.pass_ == name for each in passes))
    with_defaults: dict[str, tuple[object, object]] = {
        "shape": (layer.q, None),
        "kv-heads": (layer.kv_heads, layer.heads),
        "kv-length": (layer.kv_length, layer.length),
        "value-dim": (layer.value_dim, layer.head_dim),
        "bias-shape": (layer.bias, None),
        "pass": (commas(names), commas(PASSES)),
        "stats": (names == ("fwd",) and any(each.stats for each in passes), False),
        "knob": ([f"{name}={value}" for name, value in layer.knobs], []),
    }
    for name in _PLAIN:
        field = name.replace("-", "_")
        with_defaults[name] = (getattr(layer, field), getattr(Attention, field))
    return {name: with_defaults[name][0] for name in OPTIONS if with_defaults[name][0] != with_defaults[name][1]}


SYNTAX = Syntax(
    OPTIONS,
    describe,
    options_of,
    of_a_shape=("shape", "kv-heads", "kv-length", "value-dim", "bias-shape", "window"),
    of_any_shape=("dtype", "layout", "pass", "mask"),
    short_help="Run one attention through cuDNN and diagnose it.",
    help="""Run one scaled dot-product attention through cuDNN, check its values, say why it fails, and try fixes.

    \b
    Examples:
      cudnndiag attention --shape 4,16,2048,128 --mask causal
      cudnndiag attention --shape 2,8,512,36 --target h100
      cudnndiag attention --shape 2,8,256,64 --bias-shape 2,1,1,256 --minimize
    """,
)
