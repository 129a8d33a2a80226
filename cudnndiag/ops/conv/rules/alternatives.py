"""Changes that may make a convolution faster. Each is timed and verified before it is offered."""

from collections.abc import Mapping
from dataclasses import replace

from cudnndiag.core.dtypes import DTYPES, FIRST_WITH_BF16
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Alternative, Candidate, Fix
from cudnndiag.ops.conv.conv import AXIS_NAMES, Conv
from cudnndiag.ops.conv.rules import candidates
from cudnndiag.ops.interface import InputSizes, Speed

_CHANNEL_MULTIPLE = 8
TF32_IN_PYTORCH = "torch.backends.cudnn.allow_tf32 = True"
TF32_IN_JAX = 'jax.config.update("jax_default_matmul_precision", "tensorfloat32")'


_NO_TUNING = Fix(
    "take cuDNN's first choice for each shape, without timing the engines",
    pytorch="torch.backends.cudnn.benchmark = False",
)


class ConvSpeed(Speed[Conv]):
    def alternatives(self, conv: Conv, environment: Environment) -> list[Alternative]:
        has_tf32 = (environment.sm or 0) >= FIRST_WITH_BF16
        found = [_other_layout(conv)] if len(conv.x) > 3 else []  # PyTorch has no channels-last for 1-D layers
        if conv.inferred_groups == 1 and (conv.w[0] % _CHANNEL_MULTIPLE or conv.w[1] % _CHANNEL_MULTIPLE):
            found.append(_more_channels(conv))
        if conv.dtype == "f32" and conv.math == "fma" and has_tf32:
            found.append(_tf32(conv))
        if conv.dtype == "f32":
            found.append(_16_bits(conv, "bf16" if has_tf32 else "f16"))
        if conv.deterministic:
            found.append(_undetermined_order(conv))
        return found

    def input_sizes(self, conv: Conv) -> InputSizes:
        spatial = conv.x[2:]
        # Frameworks give cuDNN a 1-D layer as a 2-D one with a height of 1.
        if len(spatial) == 2 and spatial[0] == conv.kernel[0] == 1:
            spatial = spatial[1:]
        # The padding is left out, since "same" padding changes with the size.
        layer = (conv.x[1], conv.w, conv.stride, conv.dilation, conv.dtype)
        sizes = {"batch size": conv.batch, **dict(zip(AXIS_NAMES[len(spatial)], spatial, strict=True))}
        return InputSizes(layer, sizes, _against_replanning)


def _against_replanning(padding: str, multiples: Mapping[str, int], tuned: bool) -> list[Fix]:
    code = None
    if "batch size" not in multiples:
        last_first = ["length"] if "length" in multiples else ["width", "height", "depth"]
        amounts = [
            f"0, -x.shape[-{axis}] % {multiples[name]}" if name in multiples else "0, 0"
            for axis, name in enumerate(last_first, 1)
        ]
        while amounts[-1] == "0, 0":
            amounts.pop()
        code = f"x = torch.nn.functional.pad(x, ({', '.join(amounts)}))"
    pad = Fix(padding, changes_layer=True, pytorch=code)
    return [pad, _NO_TUNING] if tuned else [pad]


def _other_layout(conv: Conv) -> Alternative:
    candidate, remark = candidates.with_other_layout(conv), None
    if conv.w[1] == 1 < conv.x[1]:
        remark = "PyTorch runs most depthwise NCHW layers with kernels of its own, which were not timed."
    return Alternative("slow-layout", f"the layer is slow as {conv.layout.upper()}", candidate, True, remark)


def _more_channels(conv: Conv) -> Alternative:
    k, c = (count + -count % _CHANNEL_MULTIPLE for count in conv.w[:2])
    wider = conv.laid_out(conv.layout).but(x=(conv.x[0], c, *conv.x[2:]), w=(k, c, *conv.w[2:]))
    (inputs, outputs), before = ((k, c), conv.w[:2]) if conv.transposed else ((c, k), conv.w[1::-1])
    candidate = Candidate(
        f"give the layer {inputs} input and {outputs} output channels",
        wider.but(y=(conv.y[0], k, *conv.y[2:])),
        f"set C to {c} and K to {k}, and fill the new part of the filter with zeros",
        f"in_channels={inputs}, out_channels={outputs}",
        changes_layer=True,
        jax=f"features={outputs}, on an input of {inputs} channels",
    )
    remark = "The layers around it must give and take the same numbers of channels."
    return Alternative(
        "slow-size", f"the layer is slow with {before[0]} and {before[1]} channels", candidate, False, remark
    )


def _tf32(conv: Conv) -> Alternative:
    candidate = Candidate(
        "allow TF32, which changes the results",
        conv.but(math="default"),
        "use CUDNN_DEFAULT_MATH, and accept engines with the note TENSOR_CORE",
        TF32_IN_PYTORCH,
        changes_layer=True,
        jax=TF32_IN_JAX,
    )
    return Alternative("slow-precision", "the layer is slow without tensor cores", candidate)


def _16_bits(conv: Conv, dtype: str) -> Alternative:
    name = DTYPES[dtype].torch
    candidate = replace(
        candidates.with_dtype(conv.but(math="default"), dtype),
        summary=f"use {dtype}, which changes the results",
        pytorch=f'with torch.autocast("cuda", torch.{name}): y = conv(x)',
        jax=f"x, w = x.astype(jnp.{name}), w.astype(jnp.{name})",
    )
    return Alternative("slow-precision", "the layer is slow in f32", candidate)


def _undetermined_order(conv: Conv) -> Alternative:
    candidate = Candidate(
        "do without determinism, so that the rounding may vary from run to run",
        conv.but(deterministic=False),
        "accept engines with the note NONDETERMINISTIC",
        "torch.backends.cudnn.deterministic = False; torch.use_deterministic_algorithms(False)",
        changes_layer=True,
        jax="XLA_FLAGS=--xla_gpu_deterministic_ops=false",
    )
    return Alternative("slow-deterministic", "determinism makes the layer slow", candidate)
