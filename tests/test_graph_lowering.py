"""From a log to a `Graph`, through the real cuDNN, and from its log to the same `Graph`."""

import ctypes
import json
import math
import struct
from contextlib import ExitStack

import pytest

from cudnndiag.core.dtypes import encoded
from cudnndiag.core.settings import Settings
from cudnndiag.graph.graph import Graph, GraphTensor, Node
from cudnndiag.graph.nodes import not_lowerable
from cudnndiag.live.session import Session
from cudnndiag.ops.graph.device.bench import GraphBench
from cudnndiag.ops.graph.inputs import assumptions
from tests.support.graphs import BUILT, FINISHED, graphs_in, log_text

FLOAT = "CUDNN_DATA_FLOAT"
IMAGE, POOLED = (2, 32, 8, 8), (2, 32, 4, 4)
TILED = {"reordering": "CUDNN_TENSOR_REORDERING_F8_128x4"}
SCALES = {"alpha1": 1.0, "alpha2": 1.0, "mathPrec": FLOAT}
POOLING = {
    "mode": "CUDNN_RESAMPLE_MAXPOOL", "compType": FLOAT, "nanOpt": "CUDNN_NOT_PROPAGATE_NAN", "nbSpatialDims": 2,
    "windowDim": ((2, 1),) * 2, "stride": ((2, 1),) * 2, "prePad": ((0, 1),) * 2, "postPad": ((0, 1),) * 2,
    "paddingMode": "CUDNN_NEG_INF_PAD", "alpha": 1.0, "beta": 0.0,
}  # fmt: skip


def packed(shape, dtype="f16", **more):
    return GraphTensor(0, dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), **more)


def single(operation, tensors, **settings):
    numbered = tuple(tensor._replace(uid=uid) for uid, tensor in enumerate(tensors.values()))
    return Graph(numbered, (Node.of(operation, {port: uid for uid, port in enumerate(tensors)}, **settings),))


X, Y = packed(IMAGE), packed(POOLED)
BY_HAND = {
    "elu": single("POINTWISE", {"X": X, "Y": X}, pointwiseMode="CUDNN_POINTWISE_ELU_FWD", alpha=0.5, **SCALES),
    "swish": single("POINTWISE", {"X": X, "Y": X}, pointwiseMode="CUDNN_POINTWISE_SWISH_FWD", beta=0.5, **SCALES),
    "softplus": single("POINTWISE", {"X": X, "Y": X}, pointwiseMode="CUDNN_POINTWISE_SOFTPLUS_FWD", beta=2.0, **SCALES),
    "padding value": single(
        "MATMUL", {"matA": X, "matB": X, "matC": X, "mOverride": packed((2, 1, 1, 1), "i32")},
        mathPrec=FLOAT, paddingDataType="CUDNN_TYPE_FLOAT", paddingValue=-math.inf,
    ),
    "pooling": single("RESAMPLE_FWD", {"X": X, "Y": Y, "Idx": packed(POOLED, "i8")}, **POOLING),
    "pooling backward": single("RESAMPLE_BWD", {"dX": X, "dY": Y, "X": X, "Y": Y}, **POOLING),
    "concat": Graph(
        (X._replace(uid=1), X._replace(uid=2), packed((2, 64, 8, 8))._replace(uid=3)),
        (Node.of("CONCAT", {"inputDescs": (1, 2), "outputDesc": 3}, axis=1, inplaceIndex=0),),
    ),
    "quantize": single(
        "BLOCK_SCALE_QUANTIZE",
        {"X": packed((1, 128, 128)), "Y": packed((1, 128, 128), "e4m3"), "scale": packed((1, 128, 4), "e8m0", **TILED)},
        mathPrec=FLOAT, block_size=32,
    ),
    "experts": single(
        "MOE_GROUPED_MATMUL",
        {"token": packed((1, 128, 64)), "weight": packed((4, 64, 32)), "firstTokenOffset": packed((4, 1, 1), "i32"),
         "output": packed((1, 128, 32))},
        mathPrec=FLOAT, mode="CUDNN_MOE_GROUPED_MATMUL_MODE_NONE",
    ),
}  # fmt: skip


@pytest.fixture
def fresh():
    """A session whose log holds only this test's graphs."""
    with Session(Settings(target="h200")) as session:
        yield session


def test_logged_graphs_come_back_the_same(fresh, tmp_path):
    graphs = [graph for name in (*BUILT, *FINISHED) for graph in graphs_in(log_text(name))]
    assert len(graphs) > len(BUILT) + len(FINISHED)
    for graph in graphs:
        assert Graph.from_message(json.loads(json.dumps(graph.to_message()))) == graph
        fresh.run(graph, traced=True)
    fresh.save_trace(tmp_path / "again.log")
    assert set(graphs) <= set(graphs_in((tmp_path / "again.log").read_text()))


def test_no_answer_depends_on_what_was_in_cudnns_memory(h200, monkeypatch):
    """cuDNN does not clear its descriptors, so an attribute that is left out can have any value."""
    graphs = [graph for name in BUILT for graph in graphs_in(log_text(name))]
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.perturb=85")
    with Session(Settings(target="h200")) as littered:
        assert [littered.run(graph).verdict for graph in graphs] == [h200.run(graph).verdict for graph in graphs]
        assert littered.run(graphs_in(log_text("built-conv-stats"))[0]).verdict == "ok"


def test_graphs_built_by_hand_come_back_the_same(fresh, tmp_path):
    for graph in BY_HAND.values():
        fresh.run(graph, traced=True)
    fresh.save_trace(tmp_path / "again.log")
    again = graphs_in((tmp_path / "again.log").read_text())
    assert [name for name, graph in BY_HAND.items() if graph not in again] == []


def test_what_cannot_be_lowered_is_named(h200):
    signal = single("SIGNAL", {"X": X})
    (attempt,) = h200.run(signal).attempts
    assert (attempt.outcome, attempt.reason) == ("skipped", "cudnndiag cannot build the node signal")
    odd = single("RESHAPE", {"X": packed(IMAGE, "CUDNN_DATA_NEW"), "Z": X}, mode=3)
    assert not_lowerable(odd) == ["Z of the node reshape", "mode of the node reshape", "the type CUDNN_DATA_NEW"]


def test_a_setting_of_the_wrong_type_is_no_crash(h200):
    case = h200.run(single("POINTWISE", {"X": X, "Y": X}, pointwiseMode="CUDNN_POINTWISE_EXP", alpha1="one"))
    assert case.verdict == "undetermined"


def contents(graph, host):
    """The whole numbers in each integer tensor, as a replay fills them."""
    with ExitStack() as cleanup:
        bench = GraphBench(host, graph, cleanup, None)
        bench.prepare()
        types = {"i32": ctypes.c_int32, "i64": ctypes.c_int64}
        return {
            tensor.uid: list((types[tensor.dtype] * tensor.span).from_address(bench.pointers[str(tensor.uid)]))
            for tensor in graph.tensors
            if tensor.on_device and tensor.dtype in types
        }


@pytest.mark.parametrize("name", ["built-paged", "built-paged-unified"])
def test_lengths_differ_and_pages_are_shuffled(name, host):
    (graph,) = graphs_in(log_text(name))
    numbers = contents(graph, host)
    assert (numbers[8], numbers[7]) == ([90, 128], [107, 128])
    assert sorted(numbers[5]) == sorted(numbers[6]) == list(range(8)) != numbers[5] != numbers[6]
    assert "lengths that differ, shuffled pages" in assumptions(graph, has_reference=True)


@pytest.mark.parametrize("name", ["built-ragged", "built-ragged-unified"])
def test_each_ragged_item_starts_where_the_one_before_ends(name, host):
    (graph,) = graphs_in(log_text(name))
    numbers = contents(graph, host)
    assert numbers[7] == numbers[11] == [0, 90 * 256, (90 + 128) * 256]
    assert numbers[3] == numbers[5] == [0, 107 * 256, (107 + 128) * 256]


def test_queries_and_keys_that_share_their_offsets_get_the_same_lengths(host):
    (graph,) = graphs_in(log_text("built-ragged"))
    shared = (each._replace(ragged_offset=each.ragged_offset and 7) for each in graph.tensors)
    numbers = contents(graph.but(tensors=tuple(shared)), host)
    assert (numbers[8], numbers[9], numbers[7]) == ([107, 128], [107, 128], [0, 107 * 256, (107 + 128) * 256])


def test_pointers_keep_their_offsets_and_scalars_their_values(host):
    scalar = packed((1, 1, 1, 1), "f32", by_value=True, value=0.25)
    graph = single("POINTWISE", {"X": X._replace(offset=2), "B": scalar, "Y": X})
    with ExitStack() as cleanup:
        bench = GraphBench(host, graph, cleanup, None)
        assert (bench.pointers["0"] % 16, bench.pointers["2"] % 16) == (2, 0)
        assert ctypes.c_float.from_address(bench.pointers["1"]).value == 0.25


def test_scalars_are_encoded_in_their_own_type():
    assert encoded(-math.inf, "bf16") == b"\x80\xff"
    assert encoded(-1e30, "f16") == struct.pack("<e", -math.inf)
    assert encoded(-64.0, "i32") == struct.pack("<i", -64)


def test_a_default_that_only_newer_versions_log_changes_nothing():
    text = log_text("attention-dropout")
    newer = text.replace('RESHAPE_DESCRIPTOR",', 'RESHAPE_DESCRIPTOR","mode":"CUDNN_RESHAPE_VIEW_ONLY",')
    assert newer != text
    assert graphs_in(newer) == graphs_in(text)
    assert not_lowerable(graphs_in(newer.replace("VIEW_ONLY", "LOGICAL"))[1]) == ["mode of the node reshape"]
