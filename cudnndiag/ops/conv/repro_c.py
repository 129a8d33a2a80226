"""A self-contained C program that makes the same calls on the same inputs, and checks its own result."""

import struct
from string import Template

from cudnndiag.core.cudnn import engine_names
from cudnndiag.core.dtypes import DTYPES, poison_for, scale_type_for
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.core.tensor import Shape, packed_strides
from cudnndiag.ops.conv import exactness
from cudnndiag.ops.conv.conv import OPERANDS, RESULTS, Conv
from cudnndiag.ops.conv.names import ALGORITHM_PREFIXES, GRAPH_OPERATIONS, LEGACY_CALLS, MATH_TYPES, MODES

_HOST_TYPES = {"f16": "uint16_t", "f32": "float", "f64": "double"}


def program(conv: Conv, attempt: Attempt, about: list[str]) -> str:
    of_bias = attempt.step is not None
    conv = exactness.bias_gradient_as_conv(conv.lifted()) if of_bias else conv.lifted()
    api = "bias_gradient" if of_bias else attempt.api or "graph"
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
        "pinned": attempt.id is not None,
        # Another version may lack the engine, and can then still show that it gets the convolution right.
        "heuristics": attempt.id is None or attempt.outcome != "refused",
        "short": most_workspace is not None,
        "hang": attempt.outcome == "timeout",
    }
    values = {
        "about": "\n".join(f" * {line}".replace("*/", "* /") for line in about),
        "most_workspace": most_workspace,
        **_data(conv, attempt, of_bias),
        **_scales(conv, api),
        **_calls(conv, attempt),
    }
    return Template(_selected((data_of("conv") / "repro.c.in").read_text(encoding="utf-8"), switches)).substitute(
        values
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


def _numbers(numbers: Shape) -> str:
    return ", ".join(map(str, numbers))


def _data(conv: Conv, attempt: Attempt, x_is_ones: bool) -> dict[str, object]:
    result, check = RESULTS[conv.pass_], attempt.check
    tensors = exactness.tensors_in_use(conv)
    lines = []
    for name, tensor in tensors.items():
        seed, density = exactness.pattern_of(
            conv, "z" if name == result else name, check.seed if check else 0, x_is_ones
        )
        dtype = DTYPES[tensor.dtype]
        lines.append(
            f"static Tensor {name} = {{{dtype.cudnn}, {dtype.bytes}, {len(tensor.shape)}, "
            f"{{{_numbers(tensor.shape)}}}, "
            f"{{{_numbers(tensor.strides)}}}, {tensor.span}, {seed}, {density}, {conv.offset * (name == 'x')}, "
            f"{poison_for(tensor.dtype):#x}, NULL, NULL}};"
        )
    position = check.example.position if check and check.example else ()
    # Without a measurement, five deviations stand in for the largest value.
    peak = check.peak if check else 5 * abs(conv.alpha) * exactness.input_density(conv) * max(conv.terms, 1) ** 0.5
    return {
        "tensors": "\n".join(lines),
        "all_tensors": ", ".join(f"&{name}" for name in tensors),
        "pointers": ", ".join(f"{name}.device" for name in ("x", "w", "y", "z", "bias")[: 5 if conv.activation else 3]),
        "result": result,
        "primed": int(bool(conv.beta) and not conv.activation),
        "tolerance": repr(exactness.tolerance(conv, attempt.notes, peak)),
        "lowest": repr(float(DTYPES[tensors[result].dtype].lowest)),
        "highest": repr(float(DTYPES[tensors[result].dtype].highest)),
        "terms": max(conv.terms, 1),
        "suspect": sum(a * b for a, b in zip(position, packed_strides(tensors[result].shape, "nchw"), strict=False)),
        **{name: _numbers(getattr(conv, name)) for name in ("pad", "post_pad", "stride", "dilation")},
        "axes": len(conv.pad),
        "groups": conv.groups,
    }


def _scales(conv: Conv, api: str) -> dict[str, object]:
    decides = conv.compute if api == "graph" else conv.tensor(RESULTS[conv.pass_]).dtype
    dtype = conv.scale_type or scale_type_for(decides)

    def literal(value: float) -> str:
        return (
            f"{struct.unpack('H', struct.pack('e', min(max(value, -65504), 65504)))[0]:#x}"
            if dtype == "f16"
            else repr(value)
        )

    return {
        "scale_type": _HOST_TYPES[dtype],
        "scale_attribute": _HOST_TYPES[dtype].upper(),
        "alpha": literal(conv.alpha),
        "beta": literal(conv.beta),
        "one": literal(1.0),
        "meant_alpha": repr(conv.alpha),
        "meant_beta": repr(conv.beta),
        "operation_scales": "1, 0" if conv.activation else "alpha, beta",
    }


def _calls(conv: Conv, attempt: Attempt) -> dict[str, object]:
    operation, attribute, names = GRAPH_OPERATIONS[conv.pass_]
    number = attempt.id if attempt.id is not None and attempt.api == "legacy" else 1
    first, second = OPERANDS[conv.pass_]
    knobs = [
        (engine_names.KNOB_PREFIX + name if name in engine_names.KNOBS else name[1:], value)
        for name, value in attempt.knobs or conv.knobs
    ]
    return {
        "mode": MODES[conv.mode],
        "compute": DTYPES[conv.compute].cudnn,
        "precision": DTYPES[conv.pointwise_precision].cudnn,
        "math": MATH_TYPES[conv.math],
        "filter_format": f"CUDNN_TENSOR_{conv.w_layout.upper()}",
        "legacy_call": LEGACY_CALLS[conv.pass_],
        "first": first,
        "second": second,
        "algorithm": ALGORITHM_PREFIXES[conv.pass_] + engine_names.algorithm_name(conv.pass_, number),
        "activation": f"CUDNN_ACTIVATION_{(conv.activation or '').upper()}",
        "workspace": "bytes" if conv.workspace is None else conv.workspace,
        "engine": attempt.id,
        "knobs": "".join(f"{{{name}, {value}}}, " for name, value in knobs),
        "alignment": conv.declared_alignment("y"),
        "x_alignment": conv.declared_alignment("x"),
        "operation": operation,
        "attribute": attribute,
        **{f"{tensor}_attribute": name for tensor, name in zip("xwy", names, strict=True)},
    }
