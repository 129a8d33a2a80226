"""The nearest PyTorch script. PyTorch decides much for itself, so the script says what it cannot keep."""

from string import Template

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import FAULTS, RUNS, Attempt
from cudnndiag.ops.attention import inputs
from cudnndiag.ops.attention.attention import Attention

# On normal inputs, rounding reached 0.0016 of the largest value in f16, and 0.0087 in bf16. Faults gave 0.2 or more.
_SHARES = {"f16": 0.01, "bf16": 0.04, "f32": 0.01}


def _mask_as_bias(attention: Attention) -> bool:
    shifted = attention.mask == "causal-bottom-right" and attention.length != attention.kv_length
    return bool(shifted or attention.window or attention.padded or (attention.bias and attention.mask != "none"))


def _lost(attention: Attention) -> list[str]:
    bias, folded = attention.bias, _mask_as_bias(attention)
    kept_not = {
        "the inputs and the tolerance: these are normal values, under a looser one; --repro c keeps both": True,
        "the engine and its knobs: PyTorch takes the heuristics' first choice": attention.pinned is not None,
        "the bias's broadcast over the queries: PyTorch expands it, so a fault that needs it does not show": (
            bias and bias[2] == 1 < attention.length
        ),
        "the graph's own causal mask, window and padded lengths: they are written into one new attn_mask": folded,
        "the bias's strides and offset, for the same reason": (
            folded and (attention.bias_strides or attention.bias_offset)
        ),
        "an offset that is no whole number of elements": attention.bias_offset % DTYPES[attention.dtype].bytes,
        "the bottom-right alignment, which for equal lengths becomes is_causal": (
            attention.mask == "causal-bottom-right" and not folded
        ),
        "the deterministic backward pass: when asked for it, PyTorch leaves cuDNN out": attention.deterministic,
        "dropout's mask: the results are only checked to be finite": attention.dropout,
        "the backward pass alone: it gets o and the statistics from cuDNN's forward pass": attention.pass_ == "bwd",
        "f32: PyTorch gives cuDNN only f16 and bf16": attention.dtype == "f32",
        "the logged graph and its strides: PyTorch builds its own": attention.graph or attention.strides,
    }
    return [what for what, applies in kept_not.items() if applies]


def program(attention: Attention, attempt: Attempt, about: list[str]) -> str:
    lines = [*about, "PyTorch cannot keep:", *(f"  - {what}" for what in _lost(attention))]
    if attempt.by == "rules" and attempt.outcome == "refused":
        lines.append("A rule refused this, and cuDNN was not asked. PyTorch may refuse it in words of its own.")
    bias = attention.tensor("bias") if attention.bias else None
    plain = ("q", "k", "v", "layout", "mask", "window", "dropout", "bias", "query_lengths", "kv_lengths")
    return Template((data_of("attention") / "repro.py.in").read_text(encoding="utf-8")).substitute(
        {name: getattr(attention, name) for name in plain},
        about="\n".join(f"# {line}" for line in lines),
        dtype=DTYPES[attention.dtype].torch,
        scale=attention.effective_scale,
        bias_strides=bias.strides if bias else None,
        bias_span=bias.span if bias else 0,
        bias_offset=attention.bias_offset // DTYPES[attention.dtype].bytes,
        training=attention.trains,
        backward=attention.pass_ == "bwd",
        expected_to_run=attempt.outcome in (*RUNS, *FAULTS, "predicted", "skipped"),
        mask_as_bias=_mask_as_bias(attention),
        share=_SHARES[attention.dtype],
        gain=inputs.query_gain(attention),
    )
