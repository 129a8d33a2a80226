"""What a text says of where an error arose, fixes in PyTorch's terms, NaN losses, and the engines of a replay."""

import json

import pytest

from cudnndiag import diagnose_log
from cudnndiag.core.results.where import Where
from cudnndiag.ops.conv.conv import Conv
from tests.support import codes, report_of, validated
from tests.support.scripted import WRONG, ran, script_worker
from tests.test_log import PASTES, execution, log_text

FAILED = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
TORCH = "/opt/venv/lib/python3.11/site-packages/torch/nn/modules/conv.py"
FULL = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 80.00 GiB of "
    "which 1.00 GiB is free. Including non-PyTorch memory, this process has {} GiB memory in use. Of the allocated "
    "memory 20.00 GiB is allocated by PyTorch, and {} GiB is reserved by PyTorch but unallocated."
)
CHANNELS = "RuntimeError: Given {}, weight of size {}, expected input{} to have {} channels, but got 1 channels instead"
TYPES = "RuntimeError: Input type ({}) and weight type ({}) should be the same"


def traceback(error=FAILED, line=17, file="/home/user/model.py"):
    return (
        'Traceback (most recent call last):\n  File "train.py", line 90, in <module>\n    main()\n'
        f'  File "{file}", line {line}, in forward\n    x = self.conv(x)\n        ^^^^^^^^^^^^\n'
        '  File "/usr/lib/python3.11/contextlib.py", line 81, in inner\n    return func(*args)\n'
        f'  File "{TORCH}", line 554, in forward\n    return F.conv2d(\n{error}\n'
    )


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def places(text):
    report = diagnose_log(text=text)
    validated(json.loads(report.render("json")))
    return report.findings[0].places


def at(line=17, rank=None):
    return Where(None, "/home/user/model.py", line, rank)


@pytest.mark.parametrize(
    "error",
    [
        FAILED,
        "RuntimeError: GET was unable to find an engine to execute this computation",
        FULL.format(2, 79, 0.1),
        CHANNELS.format("groups=1", [8, 3, 3, 3], [2, 4, 9, 9], 3),
        TYPES.format("torch.cuda.HalfTensor", "torch.cuda.FloatTensor"),
    ],
)
def test_the_innermost_frame_of_the_users_own_code(error):
    assert places(traceback("KeyError: 'other'", 5) + traceback(error) + traceback("OSError: later", 6)) == [at()]


def test_a_case_has_the_place_too():
    dump = (PASTES / "pytorch-dump-3d.txt").read_text()
    report = diagnose_log(text=traceback(dump[dump.index("RuntimeError") :]))
    assert report.cases[0].where == [at()]


def test_an_error_does_not_take_the_traceback_of_another():
    assert places(traceback("KeyError: 'x'") + "cudnnConvolutionForward(h) failed: CUDNN_STATUS_BAD_PARAM\n") == []
    assert places(traceback("KeyError: 'x'") + FAILED) == []


def test_chained_tracebacks():
    caused = "\nThe above exception was the direct cause of the following exception:\n\n"
    assert places(traceback() + caused + traceback(f"ValueError: step failed: {FAILED}", 40)) == [at()]
    in_a_library = f'Traceback (most recent call last):\n  File "{TORCH}", line 5, in f\n    g()\n{FAILED}\n'
    assert places(in_a_library + caused + traceback("ValueError: step failed", 40)) == [at(40)]
    assert places(in_a_library) == []


@pytest.mark.parametrize(
    ("own", "library", "file"),
    [
        ("Cell In[3], line 5", f"File {TORCH}:460, in Conv2d.forward(self, input)", "In[3]"),
        ("File ~/net.py:5, in Net.forward(self, x)", f"File {TORCH}:460, in forward(self)", "~/net.py"),
        ("<ipython-input-7-ab12> in <module>", f"{TORCH} in forward(self, input)", "<ipython-input-7-ab12>"),
    ],
)
def test_ipython(own, library, file):
    text = (
        f"{'-' * 75}\nRuntimeError{' ' * 30}Traceback (most recent call last)\n{own}\n      4 x = make()\n"
        f"----> 5 net(x)\n\n{library}\n    459 def forward(self, input):\n--> 460     return f(input)\n\n{FAILED}\n"
    )
    assert places(text) == [Where(None, file, 5)]


def test_julia():
    text = (
        "ERROR: CUDNNError: CUDNN_STATUS_BAD_PARAM (code 3)\nStacktrace:\n [1] throw_api_error(res::Status)\n"
        "   @ cuDNN ~/.julia/packages/cuDNN/P9S4N/src/libcudnn.jl:11\n"
        " [2] macro expansion\n   @ ./lock.jl:267 [inlined]\n"
        " [3] train(m::Chain)\n   @ Main ~/work/train.jl:42\n [4] top-level scope\n   @ ~/work/train.jl:60\n"
    )
    assert places(text) == [Where(None, "~/work/train.jl", 42)]


@pytest.mark.parametrize(
    ("name", "module", "line"),
    [
        ("xla-backward-filter-results-mismatch", "/Conv_1/conv_general_dilated", 64),
        ("onnxruntime-status-only-alloc", "Conv_42", None),
        ("onnxruntime-frontend-json-hostname", "/stage2/down/Conv", None),
        ("tensorflow-launch-failure-hwio", "block2/conv/Conv2D", None),
        ("tensorflow-handle-creation-failure", "sequential/conv2d/Conv2D", None),
    ],
)
def test_nodes(name, module, line):
    (place,) = places((PASTES / f"{name}.txt").read_text())
    assert (place.module[-len(module) :], place.line) == (module, line)


@pytest.mark.parametrize("form", ["[rank{}]: ", "[default{}]:", "[1,{}]<stderr>:", "{}: ", "[default7]:[rank{}]: "])
@pytest.mark.parametrize("interleaved", [False, True])
def test_each_rank_keeps_its_own_error(form, interleaved):
    texts = [
        "".join(f"step {step} is done\n" for step in range(11)),
        traceback(line=17),
        traceback(line=30),
        traceback(FULL.format(2, 79, 0.1), 44),
    ]
    rows = [prefixed(form.format(rank), text).splitlines(keepends=True) for rank, text in enumerate(texts)]
    report = diagnose_log(text="".join(map("".join, zip(*rows, strict=True) if interleaved else rows)))
    found = {finding.code: set(finding.places) for finding in report.findings}
    assert found == {"undetermined": {at(17, 1), at(30, 2)}, "out-of-memory": {at(44, 3)}}


def test_a_limit_on_the_programs_memory_is_named():
    text = FULL.format(2, 79, 0.1).replace("Of the allocated", "2.80 GiB allowed; Of the allocated")
    assert "may use only 2.80 GiB" in " ".join(diagnose_log(text=text).findings[0].details)


def test_a_line_without_a_prefix_has_no_rank():
    chatter = "".join(f"[rank0]: {word} {step} is done\n" for step in range(30) for word in ("step", "test", "save"))
    assert places(chatter + traceback()) == [at()]


def test_torchruns_summary():
    def entry(rank, words):
        return (
            f"[0]:\n  time      : 2025-01-01_00:00:00\n  host      : box\n  rank      : {rank} (local_rank: {rank})\n"
            + (f"  exitcode  : 1 (pid: 7{rank})\n  error_file: <N/A>\n  traceback : {words}\n")
        )

    text = "Failures:\n" + entry(0, "Signal 15 (SIGTERM) received by PID 70") + "-" * 60
    text += "\nRoot Cause (first observed failure):\n" + entry(1, prefixed("  ", traceback()).lstrip()) + "=" * 60
    assert places(text) == [at(rank=1)]


def test_a_traceback_that_is_printed_again_with_its_rank_has_one_place():
    assert places(traceback() + prefixed("[rank1]: ", traceback())) == [at(rank=1)]


def test_a_logged_failure_gets_its_messages_place_and_keeps_it_in_a_replay(monkeypatch):
    log = log_text("workspace-too-small")
    text = log + prefixed(
        "[rank1]: ", traceback(f"RuntimeError: cuDNN error: {diagnose_log(text=log).findings[0].status}")
    )
    assert places(text) == [at(rank=1)]
    script_worker(monkeypatch, lambda request: [{"outcome": "crashed"}])
    report = diagnose_log(text=text, replay=True)
    assert {tuple(each.places) for each in report.findings if each.severity == "error"} == {(at(rank=1),)}


@pytest.mark.parametrize(
    ("error", "first", "absent"),
    [
        (FULL.format(2, 79, 0.1), "batch_size // 2", "CUDA_VISIBLE_DEVICES"),
        (FULL.format(2, 30, 0.1), "CUDA_VISIBLE_DEVICES", "expandable_segments"),
        (FULL.format(2, 79, 9), "expandable_segments", "CUDA_VISIBLE_DEVICES"),
        (FULL.format(900, 79, 0.1), "x.shape", "batch_size"),
        (CHANNELS.format("groups=1", [8, 3, 3, 3], [2, 4, 9, 9], 3), "nn.Conv2d(in_channels=4,", "permute"),
        (CHANNELS.format("groups=1", [8, 3, 3, 3], [2, 32, 32, 3], 3), "permute(0, 3, 1, 2)", "in_channels"),
        (CHANNELS.format("groups=1", [8, 6, 3], [2, 50, 6], 6), "permute(0, 2, 1)", "in_channels"),
        (CHANNELS.format("groups=1", [8, 1, 3, 3], [1, 64, 28, 28], 1), "unsqueeze(1)", "permute"),
        (CHANNELS.format("groups=4", [8, 2, 3, 3], [2, 6, 9, 9], 8), "out_channels=8", "in_channels"),
        (CHANNELS.format("transposed=1", [16, 8, 2, 2], [2, 8, 9, 9], 16), "ConvTranspose2d(in_channels=8", "permute"),
        (TYPES.format("torch.cuda.HalfTensor", "torch.cuda.FloatTensor"), "dtype=torch.float16", "device"),
        (TYPES.format("float", "c10::BFloat16"), "dtype=torch.bfloat16", "model.half"),
        (TYPES.format("torch.cuda.ByteTensor", "torch.cuda.FloatTensor"), "x.to(torch.float32)", "autocast"),
        (TYPES.format("torch.FloatTensor", "torch.cuda.FloatTensor"), "x = x.to(device)", "autocast"),
        (TYPES.format("torch.cuda.FloatTensor", "torch.FloatTensor"), "model.to(device)", "x.to("),
    ],
)
def test_fixes_in_pytorchs_terms(error, first, absent):
    fixes = diagnose_log(text=error).findings[0].fixes
    assert first in fixes[0].pytorch
    assert not any(absent in fix.pytorch or fix.proof != "untested" for fix in fixes)


@pytest.mark.parametrize(
    "line",
    [
        "step 3 loss nan", "loss=nan", "Loss: inf", " 12%|#  | 3/25 [00:01<00:09, 2.1it/s, train_loss=nan, lr=0.1]",
        "{'loss': nan, 'epoch': 0.1}", '{"loss": NaN}', "loss tensor(nan, device='cuda:0')", "Loss is nan, stopping",
        "loss: nan.", "lm loss: -inf |", "best_loss=inf loss=nan", "train/loss_step=nan",
        "Function 'ConvolutionBackward0' returned nan values in its 0th output.",
    ],
)  # fmt: skip
def test_a_nan_loss_is_not_ok(line):
    report = diagnose_log(text=f"{execution()}{line}\n")
    assert (report.verdict, codes(report)[0]) == ("undetermined", "nan-loss")
    assert report.findings[0].fixes[0].command.startswith("cudnndiag run --verify -- ")


@pytest.mark.parametrize(
    "line",
    [
        "loss nanoGPT", "best_loss=inf", "best val loss: inf", "val_loss improved from inf to 0.3", "loss info: 0.3",
        "Gradient overflow. Skipping step, loss scaler 0 reducing loss scale to 32768.0", "loss 0.3 grad_norm inf",
        "loss_scale: inf", "stop_on_nan_loss=True", "loss: 0.3 | number of nan iterations: 0", "loss inference 0.2",
    ],
)  # fmt: skip
def test_words_that_only_look_like_a_nan_loss(line):
    assert diagnose_log(text=f"{execution()}{line}\n").verdict == "ok"


def with_algorithms(*numbers):
    before, _, rest = execution().partition("val=CUDNN_CONVOLUTION_FWD_ALGO_")
    return "".join(
        f"{before}val=CUDNN_CONVOLUTION_FWD_ALGO_X ({number}){rest[rest.index(';') :]}" for number in numbers
    )


def script_algorithms(monkeypatch, wrong):
    asked = []

    def answer(request):
        asked.append("every" if request["every"] else Conv.from_message(request["problem"]).pinned)
        numbers = range(8) if request["every"] else asked[-1:]
        return [ran(number, WRONG) if number == wrong else ran(number) for number in numbers]

    script_worker(monkeypatch, answer)
    return asked


def test_a_replay_covers_each_engine_that_ran(monkeypatch):
    asked = script_algorithms(monkeypatch, wrong=2)
    report = diagnose_log(text=with_algorithms(1, 1, 2, 0, 1), replay=True)
    assert (asked[:3], codes(report)[0], report.cases[0].replayed.value) == ([1, 2, 0], "wrong-result", "fails here")


def test_a_replay_says_where_it_is_bounded(monkeypatch):
    asked = script_algorithms(monkeypatch, wrong=None)
    monkeypatch.setattr("cudnndiag.live.replay.MOST_ENGINES", 2)
    report = diagnose_log(text=with_algorithms(1, 1, 1, 0, 2, 2), replay=True)
    assert (asked, "only the 2 most used" in report.cases[0].replay) == ([1, 2], True)


def test_all_finds_an_engine_that_the_log_does_not_show(monkeypatch):
    script_algorithms(monkeypatch, wrong=6)
    assert diagnose_log(text=with_algorithms(1), replay=True).verdict == "ok"
    assert codes(diagnose_log(text=with_algorithms(1), every=True))[0] == "wrong-result"


def test_the_flag_all_implies_a_replay(tmp_path):
    (tmp_path / "log").write_text(execution())
    _, report = report_of(["log", str(tmp_path / "log"), "--all", "--target", "h200"])
    assert report["convolutions"][0]["replay"].startswith("predicted")
