"""What `check_model` expects of PyTorch, against PyTorch on a real GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.pytorch_choices import ATTENTIONS, attention_arguments

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

# In a process of its own, since a misaligned address ends the CUDA context.
SLICED = """
import sys, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
attend = torch.nn.functional.scaled_dot_product_attention
width, start = map(int, sys.argv[1:])
q = torch.randn(2, 4, 128, width, device="cuda").half()[..., start : start + 64]
k, v = torch.randn(2, 2, 4, 128, 64, device="cuda").half()
right = attend(q.double(), k.double(), v.double())
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    assert (attend(q, k, v) - right).abs().max() < 0.02
"""


@pytest.fixture(autouse=True)
def with_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    yield
    torch._C._set_deterministic_algorithms(False, warn_only=False)


def on_gpu(value):
    if not torch.is_tensor(value):
        return value
    made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
    return made.requires_grad_(value.requires_grad)


@pytest.mark.parametrize("call", ATTENTIONS, ids=str)
def test_the_same_attentions_are_sent(gpu, call):
    from cudnndiag.models import torch_calls

    arguments = {name: on_gpu(value) for name, value in attention_arguments(call).items()}
    sent = torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(*arguments.values()))
    environment = replace(gpu.environment, frameworks={"PyTorch": torch.__version__})
    reason = torch_calls.against_attention(arguments, torch_calls.Gradients(False, False), environment)
    assert (reason is None) == sent, reason


@pytest.mark.parametrize(("width", "start", "is_right"), [(72, 8, True), (68, 0, False), (72, 4, False)])
def test_only_an_aligned_slice_gives_right_values(width, start, is_right):
    done = subprocess.run([sys.executable, "-c", SLICED, str(width), str(start)], capture_output=True, text=True)
    assert (done.returncode == 0) == is_right, done.stderr
