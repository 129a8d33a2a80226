"""Which calls go to cuDNN, against PyTorch's own answers as benchmarks/pytorch_choices.py records them."""

import json

import pytest

from benchmarks.pytorch_choices import ATTENTIONS, CONVOLUTIONS, attention_arguments, convolution_arguments
from cudnndiag.core.cudnn.status import version_text, version_tuple
from cudnndiag.core.results.evidence import Environment
from tests.support import DATA

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.models
ROWS = json.loads((DATA / "pytorch_choices.json").read_text())


def answers(position):
    for pytorch, sm, cudnn, sent in ROWS:
        assert len(sent) == len(ATTENTIONS) + len(CONVOLUTIONS)
        yield Environment(version_text(cudnn), sm=sm, frameworks={"PyTorch": pytorch}), sent[position] == "1"


@pytest.fixture(autouse=True)
def usual_mode():
    yield
    torch._C._set_deterministic_algorithms(False, warn_only=False)


@pytest.mark.parametrize(("position", "call"), list(enumerate(ATTENTIONS)), ids=str)
def test_attention(position, call):
    from cudnndiag.models import torch_calls

    passed, gradients = torch_calls.as_passed(attention_arguments(call)), torch_calls.Gradients(False, False)
    for environment, sent in answers(position):
        reason = torch_calls.against_attention(passed, gradients, environment)
        assert (reason is None) == sent, (environment, reason)


@pytest.mark.parametrize(("position", "call"), list(enumerate(CONVOLUTIONS, len(ATTENTIONS))), ids=str)
def test_convolution(position, call):
    from cudnndiag.models import torch_calls

    layer = torch_calls.convolution("convolution", convolution_arguments(call), torch_calls.Gradients(False, False))
    for environment, sent in answers(position):
        # Before 2.9, large layers go by the cuDNN that the wheel was built with, and not by the stated one.
        if max(layer["shape"]) < 9000 or version_tuple(environment.frameworks["PyTorch"]) >= (2, 9):
            reason = torch_calls.against_convolution(layer, environment)
            assert (reason is None) == sent, (environment, reason)
