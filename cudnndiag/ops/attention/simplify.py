"""What "simpler" means for an attention: sizes that can shrink, and settings that can go."""

from typing import Any

from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.rules.candidates import HEAD_MULTIPLE
from cudnndiag.ops.interface import Size


def _plain(name: str, field: str) -> Size:
    return Size(name, 1, lambda each: int(getattr(each, field)), lambda each, value: each.resized(**{field: value}))


def _head_size(attention: Attention, name: str, field: str) -> Size:
    """In steps of 8, unless being no multiple of that may be the fault."""
    step = 1 if getattr(attention, field) % HEAD_MULTIPLE else HEAD_MULTIPLE
    return _plain(name, field)._replace(simplest=step, step=step)


def _group(attention: Attention) -> int:
    return max(attention.heads // attention.kv_heads, 1)


def sizes(attention: Attention) -> list[Size]:
    heads = [
        Size(
            "heads",
            1,
            lambda each: each.kv_heads,
            lambda each, value: each.resized(kv_heads=value, heads=value * _group(each)),
        ),
        Size("heads per group", 1, _group, lambda each, value: each.resized(heads=value * each.kv_heads)),
    ]
    if attention.heads % attention.kv_heads:
        heads = [_plain("query heads", "heads"), _plain("key and value heads", "kv_heads")]
    window = Size(
        "window", 1, lambda each: each.window or 1, lambda each, value: each.rebuilt(window=each.window and value)
    )
    return [
        _plain("batch", "batch"),
        *heads,
        _plain("query length", "length"),
        _plain("key length", "kv_length"),
        _head_size(attention, "head size", "head_dim"),
        _head_size(attention, "value size", "value_dim"),
        *([window] if attention.window else []),
    ]


def plainer(attention: Attention) -> dict[str, Attention]:
    defaults: dict[str, dict[str, Any]] = {
        "knobs": {"knobs": ()},
        "dropout": {"dropout": 0.0},
        "padded lengths": {"query_lengths": None, "kv_lengths": None},
        "window": {"window": None},
        "causal mask": {"mask": "none"},
        "bias": {"bias": None, "bias_strides": None, "bias_offset": 0},
        "the bias's strides": {"bias_strides": None},
        "the bias's offset": {"bias_offset": 0},
        "scale": {"scale": None},
        "determinism": {"deterministic": False},
        "statistics": {"stats": False},
    }
    options = {name: attention.rebuilt(**changes) for name, changes in defaults.items()}
    return {name: option for name, option in options.items() if option != attention.rebuilt()}


def swapped(attention: Attention) -> dict[str, Attention]:
    return {
        "type": attention.rebuilt(dtype="f16" if attention.dtype == "bf16" else "bf16"),
        "layout": attention.rebuilt(layout="bhsd" if attention.layout == "bshd" else "bshd"),
    }
