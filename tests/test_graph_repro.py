"""The programs for any graph, in C and in Python. They must give cuDNN the graph and the inputs of a replay."""

import ctypes
import shutil
from contextlib import ExitStack

import pytest

from cudnndiag import InputError, diagnose_log
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.graph.graph import Graph, Node
from cudnndiag.graph.nodes import RECIPES, descriptors_of
from cudnndiag.graph.storage import stored_bytes
from cudnndiag.ops.cudnn_numbers import choices_of
from cudnndiag.ops.graph import repro_c, repro_python
from cudnndiag.ops.graph.attentions import mask_source_of
from cudnndiag.ops.graph.device.bench import GraphBench
from cudnndiag.ops.graph.inputs import with_assumed_scalars
from cudnndiag.ops.graph.reference.formula import formula_of, lacking_in
from tests.support import DATA, run
from tests.support.c_programs import compiled
from tests.support.graphs import BUILT, graphs_in, log_text
from tests.support.made_graphs import MADE
from tests.support.played_programs import PlayedProgram
from tests.test_graph_lowering import BY_HAND, IMAGE, SCALES, X, packed, single

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C and a C++ compiler")

RAN = Attempt("graph", "ok")
VECTORS = packed((2, 8, 8, 8), "i8", vector_count=4, vector_axis=1)
GRAPHS = {
    **{name: graphs_in(log_text(name))[-1] for name in (*BUILT, "alibi-row-bias")},
    **{name: graph for name, graph in BY_HAND.items() if not name.startswith("pooling")},
    "vectors": single("POINTWISE", {"X": VECTORS, "Y": VECTORS}, pointwiseMode="CUDNN_POINTWISE_ABS", **SCALES),
    "scalars": single(
        "POINTWISE",
        {
            "X": X._replace(offset=2),
            "B": packed((1, 1, 1, 1), "bf16", by_value=True, value=float("-inf")),
            "T": packed((1, 1, 1, 1), "i32", by_value=True, value=-3),
            "Y": X,
        },
        pointwiseMode="CUDNN_POINTWISE_BINARY_SELECT",
        **SCALES,
    ),
}
NO_NAMES = ("0); exit(0", "abort", "__class__", "CUDNN_import", "CUDNN_1", "CUDNN_POINTWISE_ADD\n")
languages = pytest.mark.parametrize("language", [repro_c, repro_python], ids=["c", "python"])


def workers_inputs(graph, host):
    """Without those that a forward pass gives, whose last bits may differ."""
    derived = () if lacking_in(graph) else [target.tensor.uid for target in formula_of(graph).derived]
    with ExitStack() as cleanup:
        bench = GraphBench(host, graph, cleanup, None)
        bench.prepare()
        written = () if bench.unchecked else (*bench.results, *bench.scratch)
        given = (each for name, each in bench.memory.tensors.items() if name not in written and each.uid not in derived)
        return {each.uid: ctypes.string_at(bench.pointers[str(each.uid)], stored_bytes(each)) for each in given}


@languages
@pytest.mark.parametrize("name", GRAPHS)
def test_it_builds_the_graph_and_runs_it_on_the_inputs_of_a_replay(tmp_path, host, language, name):
    graph, given = GRAPHS[name], {}
    expected = workers_inputs(graph, host)

    def look(program):
        given.update({uid: program.read(uid, len(memory)).tobytes() for uid, memory in expected.items()})

    done = PlayedProgram(language.program(graph, RAN, ["*/ int x;"]), tmp_path, [look])
    ending = "UNDETERMINED: it ran, values not checked" if lacking_in(graph) else "FAILED: "  # nothing was written
    assert (done.code, done.output.splitlines()[-1].startswith(ending)) == (3 if lacking_in(graph) else 1, True), (
        done.output
    )
    assert done.graphs == [graph.without_arguments()]
    assert given == expected
    assert all(done.shifts[uid] == graph.by_uid[uid].offset for uid in given if graph.by_uid[uid].on_device)


def oracles_kernels(graph, **more):
    import numpy as np

    from tests.support.graph_oracle import Oracle
    from tests.support.played_graphs import mask_for

    graph, mask = with_assumed_scalars(graph), mask_for(graph)

    def write_mask(program):
        program.write(mask_source_of(graph, formula_of(graph).dropout)[0].roles["kept"], mask.numpy())

    def compute(program):
        memory = {
            each.uid: bytearray(program.read(each.uid, stored_bytes(each))) for each in graph.tensors if each.on_device
        }
        Oracle(graph, memory, mask, **more)
        for uid in memory.keys() & formula_of(graph).wiring.makers.keys():
            program.write(uid, np.frombuffer(memory[uid], np.uint8))

    return [write_mask] * (mask is not None) + [compute]


CHECKED = {name: GRAPHS[name] for name in (*BUILT, "alibi-row-bias")} | {
    name: graph
    for name, graph in MADE.items()
    if name.startswith(
        ("gelu", "swish", "relu", "logical_or", "reduction m", "convolution", "dropout", "reshape", "backward")
    )
    if not any(
        word in name for word in ("f64", "strided", "no_zeros", "node")
    )  # cuDNN 9.19 builds neither of the last two
}


@pytest.mark.models
@languages
@pytest.mark.parametrize("name", CHECKED)
def test_right_values_exit_with_0(tmp_path, language, name):
    pytest.importorskip("torch")
    done = PlayedProgram(language.program(CHECKED[name], RAN, []), tmp_path, oracles_kernels(CHECKED[name]))
    assert (done.code, done.output.splitlines()[-1]) == (0, "ok: the values are right"), done.output


@pytest.mark.models
@languages
def test_wrong_values_exit_with_1_and_name_their_result(tmp_path, language):
    pytest.importorskip("torch")
    graph = GRAPHS["built-paged"]

    def other_pages(node, operands):
        if node.operation == "PAGED_CACHE_LOAD":
            operands["pageTable"] = operands["pageTable"].flip(2)
        return operands

    done = PlayedProgram(language.program(graph, RAN, []), tmp_path, oracles_kernels(graph, spoil=other_pages))
    assert (done.code, "\nelement [0, 0, 0, " in done.output, "\no: " in done.output) == (1, True, True), done.output


def test_every_kind_of_node_can_be_written(tmp_path):
    """Also those that no log at hand has. The C compiler checks each name and type against the headers."""

    def example(type_):
        numbers = {"FRACTION": ((1, 1), (2, 1)), "SCALE": 1.0, "DOUBLE": 1.0, "BOOLEAN": True}
        return numbers.get(type_) or next(iter(choices_of(type_)), 1)

    nodes = []
    for operation, recipe in RECIPES.items():
        table = {**recipe.settings, **(recipe.function.settings if recipe.function else {})}
        settings = {name: example(type_) for name, (_, type_) in table.items()}
        nodes.append(Node.of(operation, dict.fromkeys(recipe.ports, 0), **settings))
    graph = Graph((X,), tuple(nodes))
    assert all(compiled(repro_c.program(graph, RAN, []), tmp_path, compiler).exists() for compiler in ("cc", "c++"))
    script = repro_python.program(graph, RAN, [])
    compile(script, "repro.py", "exec")
    assert all(f" BACKEND_{descriptors_of(node).kind}=" in script for node in nodes)


@languages
def test_it_keeps_the_engine_and_knobs_that_failed(tmp_path, language):
    crash = Attempt("graph", "crashed", 7, knobs=(("KERNEL_CFG", 41), ("k77", 3)))
    done = PlayedProgram(language.program(GRAPHS["built-matmul-gelu"], crash, []), tmp_path, [lambda _: None])
    assert "engine 7\nknob value 41\nknob value 3\n" in done.output


@languages
def test_a_refusal_exits_with_1_and_cudnns_status(tmp_path, language):
    graph = single("MATMUL", {"matA": X, "matB": packed((2, 32, 5, 8)), "matC": X}, mathPrec="CUDNN_DATA_FLOAT")
    done = PlayedProgram(language.program(graph, RAN, []), tmp_path, [])
    assert (done.code, "FAILED: CUDNN_STATUS_BAD_PARAM" in done.output) == (1, True), done.output


@languages
@pytest.mark.parametrize("settings", [*({"pointwiseMode": text} for text in NO_NAMES), {"unheard_of": 1}])
def test_text_from_a_log_does_not_become_code(language, settings):
    with pytest.raises(InputError, match="cannot write"):
        language.program(single("POINTWISE", {"X": packed(IMAGE), "Y": X}, **settings), RAN, [])


@pytest.mark.parametrize("language", ["c", "python"])
def test_a_log_and_its_case_file_give_the_program_of_the_suspect(tmp_path, language):
    log = DATA / "graphs/alibi-row-bias.log.xz"
    assert run(["log", log, "--emit-case", "case.toml"], cwd=tmp_path).returncode == 3
    for words in (["log", log], ["check", "case.toml", "--target", "h200"]):
        done = run([*words, "--repro", language, "--output", "program"], cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr.startswith("UNDETERMINED")) == (3, "", True), done.stderr
        played = PlayedProgram((tmp_path / "program").read_text(), tmp_path, [lambda _: None])
        assert played.graphs == graphs_in(log_text("alibi-row-bias"))[-1:]
        assert (played.code, "engine 6\nknob value 26\n" in played.output) == (1, True)


@pytest.mark.parametrize("language", ["c", "python"])
def test_a_logged_attention_keeps_its_graph_and_its_check(tmp_path, language):
    report = diagnose_log(text=log_text("attention-sliced-mask"), repro=language)
    played = PlayedProgram(report.cases[0].repro, tmp_path, [lambda _: None])
    assert played.graphs == graphs_in(log_text("attention-sliced-mask"))
    assert (played.code, "elements are wrong" in played.output) == (1, True), played.output


def test_a_healthy_layer_does_not_stand_in_for_a_failure_that_has_no_program():
    report = diagnose_log(text=log_text("matmul-refused"), repro="c")
    assert [case.repro for case in report.cases] == [None, None]
    assert "What failed is not described in full, so there is no program to write." in report.notices


def test_nor_does_it_for_an_error_that_names_no_layer(tmp_path):
    (tmp_path / "error.txt").write_text("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED\n")
    report = diagnose_log(tmp_path / "error.txt", DATA / "graphs/attention-dropout.log.xz", repro="python")
    assert (report.verdict, any(case.repro for case in report.cases)) == ("failed", False)


def test_a_report_does_not_take_the_place_of_a_program(tmp_path):
    def write(log):
        return run(["log", DATA / log, "--repro", "python", "--output", "repro.py"], cwd=tmp_path)

    script, no_graph = tmp_path / "repro.py", "calls/gru-f16.log.xz"
    assert ("no program to write" in write(no_graph).stdout, script.exists()) == (True, False)
    write("graphs/built-layernorm.log.xz")
    before = script.read_text()
    assert ("repro.py was not written" in write(no_graph).stdout, script.read_text()) == (True, before)
    script.write_text("UNDETERMINED: a stale report\n")
    write(no_graph)
    assert script.read_text().startswith("OK: ")
