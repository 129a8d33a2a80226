"""A self-contained C program that makes the same calls on the same inputs, and checks its own result."""

from string import Template

from cudnndiag.core.cudnn.engine_names import algorithm_name
from cudnndiag.core.dtypes import DTYPES, encoded, poison_for, scale_type_for
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.core.tensor import packed_strides
from cudnndiag.graph import c_source
from cudnndiag.graph.c_source import literal
from cudnndiag.ops.conv import exactness
from cudnndiag.ops.conv.conv import OPERANDS, RESULTS, Conv
from cudnndiag.ops.conv.graphs import graph_of, stored_tensors
from cudnndiag.ops.conv.names import ALGORITHM_PREFIXES, LEGACY_CALLS, MATH_TYPES, MODES

_HOST_TYPES = {"f16": "uint16_t", "f32": "float", "f64": "double"}


def program(conv: Conv, attempt: Attempt, about: list[str]) -> str:
    conv, api, of_bias = conv.lifted(), attempt.api or "graph", attempt.step is not None
    if of_bias:
        conv, api = exactness.bias_gradient_as_conv(conv), "bias_gradient"
    added_bias = conv.bias and conv.pass_ != "wgrad" and not conv.activation
    most_workspace = min((size for size in (conv.workspace, conv.workspace_limit) if size is not None), default=None)
    switches = {
        api: True,
        conv.pass_: True,
        "fused" if conv.activation else "plain": True,
        "bias": added_bias or conv.activation is not None,
        "added_bias": added_bias,
        "relu": conv.activation == "relu",
        "legacy_tensors": api != "graph" or added_bias,
        "scales": api != "graph",
        "short": most_workspace is not None,
        "hang": attempt.outcome == "timeout",
    }
    template = _selected((data_of("conv") / "repro.c.in").read_text(encoding="utf-8"), switches)
    return Template(template).substitute(
        _tensors(conv, attempt, of_bias) | _reference(conv, attempt) | _legacy_calls(conv, attempt),
        about=c_source.comment(about),
        harness=c_source.harness(),
        graph=_graph(conv, attempt) if api == "graph" else "",
        workspace="bytes" if conv.workspace is None else conv.workspace,
        most_workspace=most_workspace,
    )


def _selected(template: str, switches: dict[str, bool]) -> str:
    """Keeps the lines between `//? name` and `//.` where that switch is on."""
    kept: list[str] = []
    conditions: list[bool] = []
    for line in template.splitlines(keepends=True):
        if line.startswith("//? "):
            conditions.append(switches.get(line[4:].strip(), False))
        elif line.startswith("//."):
            conditions.pop()
        elif all(conditions):
            kept.append(line)
    return "".join(kept)


def _tensors(conv: Conv, attempt: Attempt, x_is_ones: bool) -> dict[str, object]:
    result, inputs_seed = RESULTS[conv.pass_], attempt.check.seed if attempt.check else 0
    definitions, uploads = [], []
    for name, tensor in stored_tensors(conv).items():
        seed, density = exactness.pattern_of(conv, "z" if name == result else name, inputs_seed, x_is_ones)
        definitions.append(c_source.tensor_definition(name, tensor, name))
        uploads.append(f"    upload_pattern(&{name}, {seed}, {density}, {poison_for(tensor.dtype):#x});")
    primed = literal(bool(conv.beta) and not conv.activation)
    return {"tensors": "\n".join(definitions), "uploads": "\n".join(uploads), "result": result, "primed": primed}


def _reference(conv: Conv, attempt: Attempt) -> dict[str, object]:
    result, check = conv.tensor(RESULTS[conv.pass_]), attempt.check
    position = check.example.position if check and check.example else ()
    # Without a measurement, five deviations stand in for the largest value.
    peak = check.peak if check else 5 * abs(conv.alpha) * exactness.input_density(conv) * max(conv.terms, 1) ** 0.5
    return {
        **{name: literal(getattr(conv, name)) for name in ("pad", "stride", "dilation")},
        "axes": len(conv.pad),
        "mode": MODES[conv.mode],
        "meant_alpha": repr(conv.alpha),
        "meant_beta": repr(conv.beta),
        "tolerance": repr(exactness.tolerance(conv, attempt.notes, peak)),
        "lowest": repr(float(DTYPES[result.dtype].lowest)),
        "highest": repr(float(DTYPES[result.dtype].highest)),
        "terms": max(conv.terms, 1),
        "suspect": sum(a * b for a, b in zip(position, packed_strides(result.shape, "nchw"), strict=False)),
    }


def _graph(conv: Conv, attempt: Attempt) -> str:
    graph = graph_of(conv).pinned(attempt.id, attempt.knobs or conv.knobs)
    # Another version may lack the engine, and can then still show that it gets the convolution right.
    insists = attempt.outcome == "refused"
    return f"{c_source.graph_api()}\n{c_source.graph_definition('convolution', graph, insists, defined=graph.roles)}"


def _legacy_calls(conv: Conv, attempt: Attempt) -> dict[str, object]:
    number = attempt.id if attempt.id is not None and attempt.api == "legacy" else 1
    first, second = OPERANDS[conv.pass_]
    scale_type = conv.scale_type or scale_type_for(conv.tensor(RESULTS[conv.pass_]).dtype)
    return {
        "post_pad": literal(conv.post_pad),
        "groups": conv.groups,
        "compute": DTYPES[conv.compute].cudnn,
        "math": MATH_TYPES[conv.math],
        "filter_format": f"CUDNN_TENSOR_{conv.w_layout.upper()}",
        "legacy_call": LEGACY_CALLS[conv.pass_],
        "first": first,
        "second": second,
        "algorithm": ALGORITHM_PREFIXES[conv.pass_] + algorithm_name(conv.pass_, number),
        "activation": f"CUDNN_ACTIVATION_{(conv.activation or '').upper()}",
        "scale_type": _HOST_TYPES[scale_type],
        "alpha": _scale(conv.alpha, scale_type),
        "beta": _scale(conv.beta, scale_type),
        "one": _scale(1.0, scale_type),
    }


def _scale(value: float, dtype: str) -> str:
    """C has no f16, so that is written as its bits."""
    if dtype != "f16":
        return repr(value)
    held = max(min(value, DTYPES[dtype].highest), DTYPES[dtype].lowest)
    return hex(int.from_bytes(encoded(held, dtype), "little"))
