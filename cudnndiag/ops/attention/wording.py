"""An attention as a report shows it."""

from collections.abc import Collection
from typing import Any

from cudnndiag.core.words import commas, listing
from cudnndiag.ops.attention.attention import PASS_NAMES, Attention, BeyondFlags, Sketch
from cudnndiag.ops.interface import Wording

_OF_WHOLE_ONES = (
    "layout", "mask", "window", "bias", "bias_offset", "query_lengths", "kv_lengths", "dropout", "deterministic",
    "stats",
)  # fmt: skip


class AttentionWording(Wording[Attention | Sketch]):
    noun, unit, title = "attention", "attention pass", "Attentions"
    pass_titles = PASS_NAMES
    all_passes, no_pass = "both passes", "neither pass"

    def outline(self, attention: Attention | Sketch, assumed: Collection[str] = ()) -> str:
        shapes = {"q": attention.q, "k": attention.k, "v": attention.v if attention.v != attention.k else None}
        words = [f"{name} [{commas(shape)}]" for name, shape in shapes.items() if shape]
        if not words:
            return ""
        words = ["attention", *words, *filter(None, [attention.dtype])]
        if isinstance(attention, Attention):
            settings = {
                attention.layout: True,
                attention.mask: attention.mask != "none",
                f"window {'?' if 'window' in assumed else attention.window}": attention.window,
                f"bias [{commas(attention.bias or ())}]": attention.bias,
                "padded": attention.padded,
                f"dropout {attention.dropout:.3g}": attention.dropout,
            }
            words += [word for word, applies in settings.items() if applies]
        elif isinstance(attention, BeyondFlags):
            words.append("(with more than flags describe)")
        return "  ".join(words)

    def to_json(self, attention: Attention | Sketch, assumed: Collection[str] = ()) -> dict[str, Any]:
        whole = attention if isinstance(attention, Attention) else None
        described = {
            "pass": attention.pass_,
            **{name: getattr(attention, name) for name in ("q", "k", "v", "dtype")},
            **{name: getattr(attention, name, None) for name in _OF_WHOLE_ONES},
            "bias_strides": whole.tensor("bias").strides if whole and whole.bias else None,
            "scale": whole and whole.effective_scale,
        }
        return described | dict.fromkeys(name.rstrip("_") for name in assumed)

    def pass_name(self, attention: Attention | Sketch, assumed: Collection[str] = ()) -> str:
        return "pass?" if "pass_" in assumed or attention.pass_ is None else attention.pass_

    def assumptions(self, attention: Attention | Sketch) -> str:
        if isinstance(attention, Sketch):
            return ""
        assumed = {
            "full sequence lengths": attention.graph is not None and attention.padded,
            "the usual scale": "scale" in attention.guessed,
            f"a window of {attention.window}": "window" in attention.guessed,
        }
        return listing(words for words, applies in assumed.items() if applies)
