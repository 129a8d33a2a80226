"""Graphs in cuDNN's log: what belongs to which, and what a replay makes of them."""

import lzma
import re

import pytest

from cudnndiag import diagnose_log
from cudnndiag.core.settings import Settings
from cudnndiag.graph.graph import Graph
from cudnndiag.logs.observed import Described, Observed
from cudnndiag.logs.trace.log_reader import LogReader
from cudnndiag.ops.graph.operation import mismatches
from cudnndiag.ops.graph.reader import Outline, OutlinedNode, OutlinedTensor
from cudnndiag.ops.registry import readers
from cudnndiag.render.as_json import to_dict
from tests.support import DATA, codes, validated, without_driver
from tests.support.graphs import FINISHED, log_text, recognise_nothing
from tests.support.scripted import RIGHT, WRONG, ran, script_worker

UNCHECKED = {"check": None, "unchecked": "no reference"}


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    recognise_nothing(monkeypatch)


def records_of(text):
    return [record + "\n\n\n" for record in re.split(r"\n+(?=[IWE]! CuDNN)", text.strip())]


def conv_log(name):
    return lzma.decompress((DATA / "logs" / f"{name}.log.xz").read_bytes()).decode()


@pytest.mark.parametrize("name", FINISHED)
def test_a_healthy_log_is_ok_with_one_entry_for_each_graph(name):
    text = log_text(name)
    report = validated(to_dict(diagnose_log(text=text)))
    assert report["verdict"] == "ok"
    assert len(report["graphs"]) == text.count("FinalizeGraphVisualize")
    assert sum(each["executions"] for each in report["graphs"]) == text.count("ExecuteGraphVisualize")


def test_an_execution_gives_the_engine_and_the_scalars():
    forward = diagnose_log(text=log_text("jax-attention-window")).cases[0].conv
    assert (forward.engine, bool(forward.knobs)) == (2, True)
    assert {tensor.value for tensor in forward.tensors if tensor.by_value} == {0.125, 64, float("-inf")}


def test_a_drawing_in_the_next_batch_is_found():
    text = log_text("attention-dropout")
    observed = Observed()
    reader = LogReader(observed, readers())
    for record in records_of(text):
        reader.read(record)
    reader.finish()
    ran_as = [execution.subject for entry in observed.entries.values() for execution in entry.executions]
    assert ran_as == [case.conv for case in diagnose_log(text=text).cases]


def test_two_threads_keep_their_own_graphs():
    first = records_of(log_text("attention-inference"))
    second = records_of(re.sub(r"Thread=\d+", "Thread=7", log_text("built-matmul-gelu")))
    mixed = [first[0], second[0], first[1], second[1], *first[2:]]
    graphs = to_dict(diagnose_log(text="".join(mixed)))["graphs"]
    assert [(each["nodes"], each["executions"]) for each in graphs] == [
        (["sdpa fwd"], 1),
        (["matmul", "add", "gelu fwd"], 0),
    ]


@pytest.mark.parametrize("damage", [(r"GraphVisualize", "Other"), (r'"dim":\[', '"dim":["x",'), (r'"nodes":.*', "")])
def test_without_its_json_a_graph_is_an_outline(damage):
    report = diagnose_log(text=re.sub(*damage, log_text("attention-mask-cross")))
    assert (report.verdict, [type(case.conv) for case in report.cases]) == ("ok", [Outline] * 2)
    assert {"matmul", "exp", "reduction max"} <= set(to_dict(report)["graphs"][0]["nodes"])


def test_a_refused_node_is_not_blamed_on_the_convolution_before_it():
    report = validated(to_dict(diagnose_log(text=log_text("matmul-refused"))))
    finding = report["findings"][0]
    assert (finding["category"], finding["convolutions"], finding["graphs"]) == ("dims", [], [0])
    assert "32 columns, but B has 48 rows" in finding["message"]
    assert [each["verdict"] for each in report["convolutions"]] == ["ok"]


def test_nor_is_any_other_refused_descriptor():
    text = log_text("matmul-refused").replace("OPERATION_MATMUL_DESCRIPTOR", "MATMUL_DESCRIPTOR")
    report = diagnose_log(text=text)
    assert (report.verdict, [case.verdict for case in report.cases]) == ("failed", ["ok"])


@pytest.mark.parametrize(
    ("operation", "shapes", "says"),
    [
        ("MATMUL", {"a": (4, 8, 2), "b": (4, 2, 5), "c": (4, 8, 6)}, "8 rows and 5 columns, but C has 8 and 6"),
        ("MATMUL", {"a": (4, 8, 2), "b": (3, 2, 5), "c": (4, 8, 5)}, "batch of 4, and B one of 3"),
        ("MATMUL", {"a": (4, 8, 2), "b": (2, 2, 5), "c": (4, 8, 5)}, None),
        ("POINTWISE", {"x": (2, 8), "b": (2, 3), "y": (2, 8)}, "B has the size 3 on axis 1, where Y has 8"),
        ("POINTWISE", {"x": (2, 8), "b": (8,), "y": (2, 8)}, "X has 2 axes, but B has 1"),
        ("POINTWISE", {"x": (2, 8), "b": (1, 8), "y": (2, 8)}, None),
        ("REDUCTION", {"x": (2, 8), "y": (2, 4)}, "Y has the size 4 on axis 1, where X has 8"),
        ("RESHAPE", {"x": (2, 8), "y": (3, 5)}, "16 elements into 15"),
    ],
)
def test_sizes_that_do_not_fit(operation, shapes, says):
    operands = tuple(OutlinedTensor(port, "f16", shape, True) for port, shape in shapes.items())
    found = mismatches(Outline((OutlinedNode(operation, operation.lower(), operands),)))
    assert [says in finding.message for finding in found] == [True] if says else not found


@pytest.mark.parametrize("function", ["GraphVisualize", "Other"])
def test_a_misaligned_pointer_is_a_failure_although_the_call_succeeded(function):
    report = diagnose_log(text=log_text("attention-sliced-mask").replace("GraphVisualize", function))
    assert (report.verdict, codes(report)[0]) == ("failed", "misaligned-pointer")
    assert "[2,8,512,512] (uid 4) is aligned to 2 bytes" in report.findings[0].message


def test_one_misaligned_execution_among_healthy_ones_is_the_one_to_replay():
    healthy = log_text("attention-inference")
    faulty = re.sub(r"(Uid=1: .*)00;", r"\g<1>04;", healthy)
    (case,) = diagnose_log(text=healthy + faulty + healthy).cases
    assert (case.verdict, case.executions, case.conv.by_uid[1].offset) == ("failed", 3, 4)


def test_a_convolutions_filter_is_checked_too():
    report = diagnose_log(text=re.sub(r"(Uid=119: .*)00;", r"\g<1>02;", conv_log("torch-conv-bias-relu")))
    assert (report.verdict, codes(report)[0]) == ("failed", "misaligned-pointer")
    assert report.cases[0].as_logged.by_uid[119].offset == 2


def test_only_the_exact_fusion_is_left_to_conv():
    text = conv_log("torch-conv-bias-relu")
    (exact,) = diagnose_log(text=text).cases
    assert (exact.conv.activation, exact.as_logged) == ("relu", None)
    (clipped,) = diagnose_log(text=re.sub(r'"upperClip":[^,]*', '"upperClip":6.0', text)).cases
    assert (clipped.conv.activation, len(clipped.as_logged.nodes)) == (None, 4)


def test_another_operation_can_recognise_a_graph(monkeypatch):
    known = Outline(())
    monkeypatch.setattr(readers()[0], "recognise", lambda graph: Described(known))
    (case,) = diagnose_log(text=log_text("attention-inference")).cases
    assert (case.conv, type(case.as_logged), case.executions) == (known, Graph, 1)


def test_a_healthy_replay_is_verified_and_says_what_it_assumed(monkeypatch):
    asked = []
    script_worker(monkeypatch, lambda request: asked.append(request) or [ran(2)])
    report = diagnose_log(text=log_text("attention-9.14"), replay=True)
    assert (report.verdict, {case.replayed.value for case in report.cases}) == ("ok", {"verified"})
    assert "lengths that differ" in report.cases[1].replay
    assert [Graph.from_message(request["problem"]) for request in asked] == [case.conv for case in report.cases]


@pytest.mark.parametrize(
    ("answer", "verdict", "words"),
    [
        (ran(2, RIGHT | {"sampled": 0.004}), "ok", "0.4% of the elements compared"),
        (ran(2, RIGHT | {"left_out": ["stats"]}), "undetermined", "no element of stats could be compared"),
        (ran(2, RIGHT | {"informative": False}), "undetermined", "nearly all zeros"),
        (ran(2, None, unchecked="NVRTC was not found"), "undetermined", "NVRTC was not found"),
    ],
)
def test_a_replay_says_what_it_did_not_compare(monkeypatch, answer, verdict, words):
    script_worker(monkeypatch, lambda request: [answer])
    report = diagnose_log(text=log_text("attention-inference"), replay=True)
    assert (report.verdict, words in report.render(verbose=True)) == (verdict, True), report.render(verbose=True)


def test_wrong_values_of_a_logged_graph_do_not_ask_for_a_log(monkeypatch):
    script_worker(monkeypatch, lambda request: [ran(2, WRONG | {"damaged_tensors": ["dq"]})])
    text = diagnose_log(text=log_text("alibi-row-bias"), replay=True).render()
    assert ("40 wrong, in dq" in text, "your_program.py" in text) == (True, False), text


def test_a_fused_convolution_is_replayed_whole(monkeypatch):
    asked = []
    script_worker(monkeypatch, lambda request: asked.append(request) or [ran(0)])
    report = diagnose_log(text=log_text("built-conv-stats"), replay=True)
    assert [(each["operation"], len(each["problem"]["nodes"])) for each in asked] == [("graph", 5)]
    assert (report.verdict, len(to_dict(report)["convolutions"])) == ("ok", 1)


@pytest.mark.parametrize("name", ["attention-batch-70000", "attention-sliced-mask"])
@pytest.mark.parametrize(
    ("answer", "standing"), [({"outcome": "crashed"}, "reproduced"), (ran(2), "not reproduced here")]
)
def test_a_logged_failure_is_reproduced_or_not(monkeypatch, name, answer, standing):
    script_worker(monkeypatch, lambda request: [answer])
    report = diagnose_log(text=log_text(name), replay=True)
    assert (report.verdict, report.cases[-1].replayed.value) == ("failed", standing)


def test_a_replay_names_the_node_that_it_cannot_build(monkeypatch):
    script_worker(monkeypatch, lambda request: pytest.fail("it must not be run"))
    report = diagnose_log(text=log_text("attention-inference").replace("SDPA_FWD", "NEW_THING"), replay=True)
    assert (report.verdict, report.cases[0].replay_remark) == (
        "undetermined",
        "cudnndiag cannot build the node new thing",
    )


@without_driver
def test_a_target_does_not_predict_runtime_compiled_engines():
    report = diagnose_log(text=log_text("attention-dropout"), replay=Settings(target="h200"))
    assert (report.verdict, {case.replayed.value for case in report.cases}) == ("undetermined", {"not predicted"})


def with_overlong_records(text):
    """cuDNN writes at most 64 KiB of a record, so a large graph's lack their engine, pointers and thread."""

    def cut(record):
        head, *nodes = record.partition("engine_id: ")[0].split("operation: type=")
        is_of_a_graph = len(nodes) > 20 and "GraphVisualize" not in head
        return "operation: type=".join([head, *nodes * 3])[:68000] + "\n\n\n" if is_of_a_graph else record

    return "".join(map(cut, re.split(r"(?m)^(?=[IWE]! CuDNN)", text)))


@pytest.mark.parametrize("prefix", ["", "2026-03-01T10:00:00.1234567Z "])
def test_a_graph_whose_records_cudnn_cuts_off_is_read_from_its_json(prefix):
    whole = log_text("alibi-row-bias")
    cut = with_overlong_records(whole)
    assert cut.count("Process=") < whole.count("Process=")
    expected, report = diagnose_log(text=whole), diagnose_log(text=re.sub(r"(?m)^", prefix, cut))
    assert [(case.executions, case.to_replay) for case in report.cases] == [
        (1, case.to_replay) for case in expected.cases
    ]
    assert (report.summary, report.notices) == (expected.summary, expected.notices)
