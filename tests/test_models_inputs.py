"""What `check` takes, as far as it needs neither PyTorch nor ONNX."""

import sys

import pytest

import cudnndiag
from cudnndiag import InputError, Settings, check, convolution

H200 = Settings(target="h200")


def test_layers_in_memory_and_paths(tmp_path):
    layers = [convolution(shape="2,8,9,9"), *cudnndiag.attention(shape="1,2,64,64", pass_="fwd")]
    report = check(layers, H200, emit_suite=tmp_path / "suite.toml")
    assert (report.verdict, len(report.cases), report.command) == ("ok", 4, None)
    again = check(tmp_path / "suite.toml", H200)
    assert [case.conv for case in again.cases] == [case.conv for case in report.cases]
    with pytest.raises(InputError, match="overwrite"):
        check(tmp_path / "suite.toml", H200, emit_suite=tmp_path / "suite.toml")


@pytest.mark.parametrize("suite", [[], [[]], ["a.toml"], 3, {"shape": 1}, "weights.pt"])
def test_what_is_no_suite(suite):
    with pytest.raises(InputError):
        check(suite, H200)


def test_input_shapes_need_a_model():
    with pytest.raises(InputError, match="ONNX"):
        check(None, H200, input_shapes={"x": (1, 2)})


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"cudnndiag\[onnx\]"):
        check("model.onnx", H200)
