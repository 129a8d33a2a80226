"""The nearest PyTorch script. PyTorch decides much for itself, so the script says what it cannot keep."""

from collections.abc import Iterator

from cudnndiag.model import exactness
from cudnndiag.model.conv import Conv
from cudnndiag.model.describe import transposed_output
from cudnndiag.model.dtypes import DTYPES, default_compute
from cudnndiag.model.evidence import Attempt

_SCRIPT = '''\
{about}
{imports}

{api}import torch
import torch.nn.functional as F

torch.backends.cudnn.benchmark = {benchmark}
torch.backends.cudnn.benchmark_limit = 0
torch.backends.cudnn.deterministic = {deterministic}
torch.backends.cudnn.allow_tf32 = {tf32}
torch.manual_seed(0)


def values(*shape):
    """-1, 0 and 1, thinned with zeros so that every right sum is exact."""
    signs = torch.randint(0, 2, shape) * 2 - 1
    return (signs * (torch.rand(shape) < {density:.6g})).double()


{shifted}def layer(x, w, bias, gradient):
{body}


x, w, gradient = values{input_shape}, values{filter_shape}, {gradient}
bias = {bias}
got = layer(
    {input},
    {filter},
    {gpu_bias},
    {gpu_gradient},
)
expected = layer(x, w, bias, gradient)  # in float64 on the CPU, without cuDNN
error = (got.double().cpu() - expected).abs().nan_to_num(float("inf"))
# PyTorch may choose an engine that rounds, such as FFT or Winograd.
wrong = int((error > {share} * expected.abs().max()).sum())
print(f"cuDNN {{torch.backends.cudnn.version()}}: {{wrong}} of {{error.numel()}} elements are wrong")
sys.exit(1 if wrong else 0)
'''
_SHIFTED = """\
def shifted(tensor, elements):
    memory = torch.empty(tensor.numel() + elements, dtype=tensor.dtype, device="cuda")
    return memory.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


"""


def _lost(conv: Conv, attempt: Attempt) -> Iterator[str]:
    if attempt.id is not None:
        yield f"{attempt.label(conv.pass_)}: PyTorch makes its own choice, and may not pick it"
    kept_not = {
        "the compute type: PyTorch derives it from the tensors'": conv.compute != default_compute(conv.dtype),
        "the output's type, layout and strides: PyTorch allocates the output": conv.y_dtype != conv.dtype
        or conv.y_layout != conv.layout
        or conv.y_strides is not None,
        "the output's shape: PyTorch computes it": conv.y != conv.formula_y and not conv.transposed,
        "unusual strides and mixed layouts: PyTorch copies such tensors before it calls cuDNN": bool(conv.x_strides)
        or conv.w_layout != conv.layout,
        "alpha, beta and their type": (conv.alpha, conv.beta, conv.scale_type) != (1, 0, None),
        "the workspace's size": conv.workspace is not None or conv.workspace_limit is not None,
        "the declared alignment: PyTorch declares the true one": conv.alignment is not None,
        "convolution mode: PyTorch always cross-correlates": conv.mode == "convolution",
        "the math type, beyond whether TF32 is allowed": conv.math in ("tensor-op", "allow-conversion"),
        "uneven padding, which becomes a padded copy": conv.pad != conv.post_pad,
        "cuDNN's bias and fused calls: PyTorch applies those itself": conv.bias,
    }
    yield from (what for what, applies in kept_not.items() if applies)


def _body(conv: Conv) -> list[str]:
    axes, uneven = len(conv.pad), conv.pad != conv.post_pad
    padding = (0,) * axes if uneven else conv.pad
    amounts = tuple(amount for ends in zip(conv.pad[::-1], conv.post_pad[::-1], strict=True) for amount in ends)
    groups = conv.inferred_groups or conv.groups
    settings = f"stride={conv.stride}, padding={padding}, dilation={conv.dilation}, groups={groups}"
    if conv.transposed:
        extra = tuple(a - b for a, b in zip(conv.x[2:], transposed_output(conv)[2:], strict=True))
        call = f"F.conv_transpose{axes}d(x, w, bias, {settings}, output_padding={extra})"
        call = f"F.pad({call}, {tuple(-amount for amount in amounts)})" if uneven else call
    else:
        call = f"F.conv{axes}d({f'F.pad(x, {amounts})' if uneven else 'x'}, w, bias, {settings})"
    if conv.layer_pass == "fwd":
        return [f"return {call}" + ".relu()" * (conv.activation == "relu")]
    wanted = "x" if conv.layer_pass == "dgrad" else "w"
    return [f"{wanted}.requires_grad_()", f"return torch.autograd.grad({call}, {wanted}, gradient)[0]"]


def program(conv: Conv, attempt: Attempt, about: list[str]) -> str:
    source, output = ("y", "x") if conv.transposed else ("x", "y")

    def on_gpu(variable: str, name: str) -> str:
        tensor = conv.tensor(name)
        layout = conv.layout if name == "x" else getattr(conv, f"{name}_layout")
        moved = f'{variable}.to("cuda", torch.{DTYPES[tensor.dtype].torch})'
        if layout == "nhwc" and len(tensor.shape) > 3:
            moved += f".contiguous(memory_format=torch.channels_last{'_3d' * (len(tensor.shape) == 5)})"
        shift = conv.offset // DTYPES[tensor.dtype].bytes if name == "x" else 0
        return f"shifted({moved}, {shift})" if shift else moved

    lost = [f"  - {what}" for what in _lost(conv, attempt)]
    forward = conv.layer_pass == "fwd"
    output_shape = conv.x if conv.transposed else tuple(max(size, 1) for size in conv.formula_y)
    with_bias = conv.bias and forward
    return _SCRIPT.format(
        about="\n".join(f"# {line}" for line in [*about, *(["PyTorch cannot keep:", *lost] if lost else [])]),
        imports="import os\nimport sys" if attempt.api == "legacy" else "import sys",
        api='os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"  # the legacy API\n' * (attempt.api == "legacy"),
        benchmark=attempt.id is not None and (conv.pinned is not None or not attempt.picked),
        deterministic=conv.deterministic,
        tf32=conv.math != "fma",
        density=exactness.input_density(conv),
        shifted=_SHIFTED * bool(conv.offset),
        body="\n".join(f"    {line}" for line in _body(conv)),
        input_shape=conv.tensor(source).shape,
        filter_shape=conv.w,
        gradient="None" if forward else f"values{output_shape}",
        bias=f"values({output_shape[1]})" if with_bias else "None",
        input=on_gpu("x", source),
        filter=on_gpu("w", "w"),
        gpu_bias=f'bias.to("cuda", torch.{DTYPES[conv.tensor(source).dtype].torch})' if with_bias else "None",
        gpu_gradient="None" if forward else on_gpu("gradient", output),
        share=exactness.transform_share(conv.dtype),
    )
