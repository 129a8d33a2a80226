"""Attention in cuDNN's log, in the frontend's, in HLO and in the errors of frameworks."""

import json
import lzma
import re
from random import Random

import pytest

import cudnndiag
from cudnndiag import Settings, diagnose_log
from cudnndiag.core.resources import table
from cudnndiag.core.results.evidence import Attempt, Case, Environment
from cudnndiag.graph.from_json import graph_in
from cudnndiag.graph.graph import Graph
from cudnndiag.ops.attention.attention import Attention, BeyondFlags
from cudnndiag.ops.attention.command import describe
from cudnndiag.ops.attention.graphs import graph_of
from cudnndiag.ops.attention.operation import OPERATION
from cudnndiag.ops.attention.recognise import recognise
from cudnndiag.ops.attention.samples import random_problem
from tests.support import DATA, codes
from tests.support.graphs import FINISHED, log_text

HOPPER = Environment(cudnn_version="9.19.0", sm=90)
WAY_OUT = "torch.backends.cuda.enable_cudnn_sdp(False)"
IN_SDPA = "Traceback (most recent call last):\n    y = F.scaled_dot_product_attention(q, k, v)\n"
FRONTEND_ERROR = IN_SDPA + "RuntimeError: cuDNN Frontend error: "


def sample(name):
    return (DATA / "attention" / f"{name}.txt").read_text()


def frontend_graphs(name):
    lines = lzma.decompress((DATA / "attention" / f"frontend-graphs-{name}.jsonl.xz").read_bytes()).decode()
    return list(dict.fromkeys(map(graph_in, lines.splitlines())))


def one(**flags):
    return describe({"shape": "2,4,128,64", "pass": "bwd"} | {k.replace("_", "-"): v for k, v in flags.items()})[0]


def edited(graph, uid, **changes):
    return graph.but(tensors=tuple(each._replace(**changes) if each.uid == uid else each for each in graph.tensors))


@pytest.mark.parametrize("version", [90100, 91002, 91400, 91900])
def test_what_we_build_is_recognised_as_what_it_was_built_from(version):
    random = Random(version)
    for _ in range(120):
        attention = random_problem(random, {}, HOPPER)
        graph, roles = graph_of(attention, version)
        subject, assumed, as_logged = recognise(graph)
        assert (assumed, as_logged.graph, as_logged.tensors) == ((), graph, attention.tensors), attention
        assert dict(as_logged.roles).items() <= roles.items()
        assert subject.effective_scale == pytest.approx(attention.effective_scale)
        assert subject.padded == ("kv_lengths" in roles)
        # A graph holds no lengths, and with one head or one query it does not show the layout.
        unseen = {name: getattr(attention, name) for name in ("query_lengths", "kv_lengths", "scale", "layout")}
        assert subject.but(**unseen) == attention.but(deterministic=attention.deterministic and subject.pass_ == "bwd")
        assert recognise(graph.without_arguments()).subject.identity() == subject.identity()


def test_the_graphs_of_the_frontend_are_recognised():
    found = [recognise(graph) for graph in frontend_graphs("plain")]
    masks = ["causal"] * 2 + ["causal-bottom-right"] * 4 + ["none"] * 4
    assert [(each.subject.mask, each.subject.pass_) for each in found] == [*zip(masks, ["fwd", "bwd"] * 5, strict=True)]
    for each in found:
        assert all(tensor.value is not None for tensor in each.as_logged.graph.tensors if tensor.by_value)
    assert (
        OPERATION.wording.assumptions(found[0].as_logged) == "full sequence lengths, the usual scale and a window of 96"
    )


def test_alibi_a_right_bound_unequal_heads_and_dbias_are_never_verified():
    graphs = frontend_graphs("more")
    assert [(type(each.subject), each.as_logged) for each in map(recognise, graphs)] == [
        (BeyondFlags, graph) for graph in graphs
    ]
    assert len(graphs) == 7


@pytest.mark.parametrize("name", ["fp8", "paged", "paged-unified", "ragged", "ragged-unified"])
def test_other_kinds_are_listed_and_replayed_as_graphs(name):
    report = diagnose_log(text=log_text(f"built-{name}"))
    assert {(type(case.as_logged), case.command) for case in report.attentions} == {(Graph, None)}
    assert "with more than flags describe" in report.render(verbose=True)
    assert len(json.loads(report.render("json"))["attentions"]) == len(report.cases)


@pytest.mark.parametrize("name", ["matmul-gelu", "layernorm", "conv-elu"])
def test_other_graphs_are_no_attention(name):
    assert not diagnose_log(text=log_text(f"built-{name}")).attentions


@pytest.mark.parametrize("pass_", ["fwd", "bwd"])
def test_a_graph_with_one_node_changed_is_not_verified(pass_):
    graph = graph_of(one(mask="causal", window=9, dropout=0.25, kv_heads=2, **{"pass": pass_}), 91900).graph
    for index, node in enumerate(graph.nodes):
        if node.operation == "POINTWISE" and not (pass_ == "fwd" and index in _of_unused_stats(graph)):
            other = node._replace(
                settings=tuple((dict(node.settings) | {"pointwiseMode": "CUDNN_POINTWISE_MAX"}).items())
            )
            found = recognise(graph.but(nodes=(*graph.nodes[:index], other, *graph.nodes[index + 1 :])))
            assert found is None or isinstance(found.subject, BeyondFlags), node


def _of_unused_stats(graph):
    index = [node.name for node in graph.nodes].index("log")
    return index, index + 1


def test_other_scalars_and_overlapping_tensors_are_not_verified():
    graph, roles = graph_of(one(mask="causal", dropout=0.25), 91900)
    hidden, growth = (next(each.uid for each in graph.tensors if each.value == value) for value in (-1e999, 4 / 3))
    for changed in (
        edited(graph, hidden, value=-100.0),
        edited(graph, growth, value=1.0),
        edited(graph, roles["dk"], strides=(0, 64, 256, 1)),
        edited(graph, roles["dv"], dtype="f32"),
    ):
        assert isinstance(recognise(changed).subject, BeyondFlags)


def test_strides_that_no_flag_gives_are_kept_for_the_replay():
    fused = (3 * 32768, 64, 3 * 256, 1)
    attention = one().but(strides=tuple((role, fused) for role in "qkv"))
    subject, _, as_logged = recognise(graph_of(attention, 91900).graph)
    assert (subject, as_logged.strides) == (one(), attention.strides)


@pytest.mark.parametrize("name", FINISHED)
def test_a_healthy_log_is_ok_and_has_one_entry_for_each_pass(name):
    report = diagnose_log(text=log_text(name))
    passes = [case.conv.pass_ for case in report.cases]
    assert (report.verdict, passes) == ("ok", ["fwd"] if "inference" in name else ["fwd", "bwd"])
    for case in report.cases:
        assert case.executions and not case.assumed and isinstance(case.as_logged, Attention)
        assert Attention.from_message(json.loads(json.dumps(case.as_logged.to_message()))) == case.as_logged


@pytest.mark.parametrize("with_output", [False, True])
@pytest.mark.parametrize(
    ("name", "code", "words"),
    [("attention-batch-70000", "batch-too-large", "70,000"), ("attention-sliced-mask", "misaligned-pointer", "mask")],
)
def test_a_failing_log_has_one_error(name, code, words, with_output):
    report = diagnose_log(text=log_text(name) + "\n" + sample(name) * with_output)
    (error,) = [each for each in report.findings if each.severity == "error"]
    assert (error.code, words in error.message, bool(error.fixes[0].command)) == (code, True, True)
    assert error.fixes[-1].pytorch.startswith(WAY_OUT)


def test_hlo_gives_the_attention_that_the_log_gives():
    in_log, in_hlo = (diagnose_log(text=read("jax-attention-window")).cases for read in (log_text, sample))
    assert [case.conv for case in in_hlo] == [case.conv.unpinned() for case in in_log]
    assert in_hlo[0].conv.window == 64


def test_an_error_that_quotes_hlo_is_about_that_call():
    call = sample("jax-attention-window").splitlines()[0].replace(",64]", ",36]")
    report = diagnose_log(text=f"XlaRuntimeError: INTERNAL: it could not be compiled: {call}")
    assert (codes(report)[0], report.attentions[0].conv.q) == ("head-size", (2, 4, 512, 36))


def test_the_log_of_the_frontend():
    report = diagnose_log(text=sample("frontend"))
    assert report.verdict == "ok"
    assert [(case.conv.k, case.conv.mask, case.conv.engine) for case in report.attentions] == [
        ((2, 2, 500, 128), "causal", engine) for engine in (2, 6)
    ]


def test_a_refusal_in_the_log_of_the_frontend_is_one_finding_with_its_sizes():
    report = diagnose_log(text=sample("frontend-refused") + FRONTEND_ERROR + "hidden_dim should be multiple of 8\n")
    assert (codes(report), report.findings[0].reason) == (["head-size"], "hidden_dim should be multiple of 8")
    assert "36" in report.summary


def test_an_engine_that_the_frontend_passed_over_is_no_failure():
    text = sample("frontend").replace(
        "[cudnn_frontend] Check", "[cudnn_frontend] ERROR: no luck\n[cudnn_frontend] Check"
    )
    assert diagnose_log(text=text).verdict != "failed"


def test_a_graph_that_is_printed_after_an_error_is_its_subject():
    graph = re.search(r'^\{"context.*', sample("frontend-refused"), re.MULTILINE)[0]
    assert codes(diagnose_log(text=f"CUDNN_FE failure 8: GRAPH_NOT_SUPPORTED ; GPU=0\n{graph}")) == ["head-size"]


ERRORS = [
    (sample("attention-f32"), "unsupported-type", "float"),
    (sample("attention-head-dim-36"), "head-size", "multiple of 8"),
    (sample("attention-head-dim-512"), "head-too-large", "256"),
    (sample("attention-batch-70000"), "execution-fault", "attention"),
    (sample("jax-attention-head-dim-36"), "head-size", "36"),
    ("NotImplementedError: The head dim must be <= 128 and a multiple of 8, but got 160.", "head-too-large", "160"),
    ("NotImplementedError: Unsupported sequence length Q 77, KV 77.", "sequence-length", "77"),
    ("RuntimeError: No available kernel. Aborting execution.", "undetermined", "attention"),
    (FRONTEND_ERROR + "[cudnn_frontend] Error: No execution plans support the graph.", "undetermined", "attention"),
    (FRONTEND_ERROR + "a reason of the future", "undetermined", "a reason of the future"),
    (FRONTEND_ERROR + "cudnn SDPA operation requires Ampere and above", "unsupported-gpu", "sm80"),
    (FRONTEND_ERROR + "For cuDNN version below 9.2.0, sliding window\nattention is not", "cudnn-too-old", "9.2.0"),
    (FRONTEND_ERROR + "s_q = s_kv = 1 is not supported.", "sequence-length", "one key"),
    (
        FRONTEND_ERROR + "No valid engine configs for Matmul_MUL_\n{}\n"
        "Warning: CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING; Reason: nvrtc == nullptr",
        "missing-dependency",
        "NVRTC",
    ),
    (
        "RuntimeError: fused_attn_f16.cu:7 in function f: cuDNN Error: Num hidden_dim should be less than or equal to "
        "256 and hidden_dim should be multiple of 8. For more information, enable cuDNN error logging",
        "head-too-large",
        "256",
    ),
    (IN_SDPA + "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", "undetermined", "attention"),
]


@pytest.mark.parametrize(("text", "code", "words"), ERRORS, ids=range(len(ERRORS)))
def test_an_error_names_its_cause_and_the_way_out(text, code, words):
    report = diagnose_log(text=text)
    (error,) = [each for each in report.findings if each.severity != "note"]
    assert (report.verdict, error.code, words in error.message) == ("failed", code, True)
    ways_out = {"JAX": 'implementation="xla"', "Transformer Engine": "NVTE_FUSED_ATTN=0"}
    assert ways_out.get(report.environment.caller, WAY_OUT) in report.render()
    assert "too little" not in report.render(verbose=True)
    assert ("PyTorch: " in report.render()) == (report.environment.caller not in ways_out)


def test_a_convolution_in_an_attention_block_is_not_taken_for_attention():
    text = 'File "attention.py", in forward\n    return F.conv2d(x, w)\nRuntimeError: cuDNN Frontend error: it broke'
    assert WAY_OUT not in diagnose_log(text=text).render()


def test_every_stated_reason_has_a_code_and_its_fields():
    for row in table("refusals")["reason"]:
        assert row["code"] in table("findings")
        assert {*re.findall(r"\{(\w+)\}", row["message"] + row.get("fix", ""))} <= {
            *re.compile(row["pattern"]).groupindex
        }


@pytest.mark.parametrize("name", ["frontend", "frontend-refused", "jax-attention-window"])
def test_damaged_numbers_end_in_a_report(name):
    text, random = sample(name), Random(name)
    numbers = list(re.finditer(r"\d+|null|true|false", text))
    for each in random.sample(numbers, 80):
        damage = random.choice(["0", "-1", "9" * 30, "null", "1e999", "[]"])
        assert diagnose_log(text=text[: each.start()] + damage + text[each.end() :]).render("json")


def notes(attention, environment=HOPPER, logged=False):
    case = Case(attention, [Attempt("graph", "ok", logged=logged)])
    return [
        each.message for each in OPERATION.rules.advice(case, attention, [], environment) if each.severity == "note"
    ]


@pytest.mark.parametrize(
    ("flags", "sm", "who", "words"),
    [
        ({"bias_shape": "2,1,1,128"}, 90, "JAX", "1,128"),
        ({"kv_length": 77, "bias_shape": "2,1,128,77"}, 90, "JAX", "128 and 77"),
        ({"value_dim": 32}, 80, "JAX", "64 and 32"),
        ({"shape": "2,4,128,256"}, 80, "JAX", "256, is over 128"),
        ({"kv_length": 1}, 90, "PyTorch", "one key"),
        ({"shape": "2,4,1,64", "kv_length": 9}, 100, "PyTorch", "decoding"),
    ],
)
def test_a_note_says_which_framework_would_keep_it_from_cudnn(flags, sm, who, words):
    given = notes(one(**flags), Environment(cudnn_version="9.19.0", sm=sm))
    assert any(note.startswith(who) and words in note for note in given), given


def test_plain_and_logged_attentions_get_no_such_note():
    assert notes(one(shape="4,16,2048,128", mask="causal")) == notes(one(kv_length=1), logged=True) == []


def test_turning_cudnn_off_is_not_said_to_be_enough_for_too_large_a_batch():
    finding = cudnndiag.diagnose(cudnndiag.attention(shape="70000,1,16,16"), Settings(target="h200")).findings[0]
    assert (finding.code, "split the batch as well" in finding.fixes[-1].summary) == ("batch-too-large", True)
