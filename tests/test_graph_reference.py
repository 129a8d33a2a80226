"""The reference for any graph, with its kernels on the CPU or the GPU, and PyTorch's nodes in place of cuDNN."""

import math
from contextlib import ExitStack
from random import Random

import pytest

from cudnndiag import attention, convolution
from cudnndiag.core.results.evidence import Environment
from cudnndiag.graph.graph import Node
from cudnndiag.ops.attention.device.bench import AttentionBench
from cudnndiag.ops.attention.graphs import graph_of
from cudnndiag.ops.conv import graphs as conv_graphs
from cudnndiag.ops.conv.device.bench import ConvBench
from cudnndiag.ops.graph import samples
from cudnndiag.ops.graph.device.bench import GraphBench
from cudnndiag.ops.graph.reference.formula import formula_of, lacking_in
from cudnndiag.ops.graph.reference.pieces import CELL_BYTES, Limits, Schedule
from cudnndiag.ops.graph.reference.steps import NoReferenceError
from cudnndiag.worker.verify.arguments import Action
from cudnndiag.worker.verify.bench import Buffer
from tests.support.graphs import BUILT, graphs_in, log_text
from tests.support.made_graphs import MADE, DrawnAttention, forward_attention
from tests.support.made_graphs import graph_of as drawn
from tests.test_graph_lowering import BY_HAND

torch = pytest.importorskip("torch")
from tests.support.played_graphs import played  # noqa: E402

pytestmark = pytest.mark.models

LOGGED = {name: graphs_in(log_text(name))[-1] for name in (*BUILT, "alibi-row-bias")}
BACKWARD = {
    name: graph_of(attention(shape="2,4,40,32", kv_heads=2, kv_length=56, pass_="bwd", **more)[0], 91900).graph
    for name, more in {
        "backward": {"mask": "causal"},
        "backward with dropout": {"dropout": 0.25},
        "padded backward": {"query_lengths": "30,40", "kv_lengths": "50,56", "mask": "causal-bottom-right"},
    }.items()
}
GRAPHS = MADE | LOGGED | BACKWARD
IN_PIECES = [
    name for name in GRAPHS if " " in name or name in ("sink", "dropout", "fp8", "paged", "ragged", "bilinear")
]


def is_right(check):
    return check.informative and not (check.damaged or check.left_out or check.sampled)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_right_kernel_passes(device, name):
    with played(device, GRAPHS[name]) as graph:
        check = graph.checked()
    assert is_right(check), check
    assert check.tolerance_used < 0.75


@pytest.mark.parametrize("name", IN_PIECES)
def test_pieces_give_what_the_whole_gives(device, name):
    with played(device, GRAPHS[name]) as graph:
        whole = graph.checked()
    room = Schedule(formula_of(GRAPHS[name]), Limits(1 << 30)).cells * CELL_BYTES // 3
    with played(device, GRAPHS[name], Limits(max(room, 1 << 17))) as graph:
        in_pieces = graph.checked()
    assert in_pieces == whole


def scaled_operand(node, port):
    def spoil(each, operands):
        if each == node:
            operands[port] = operands[port] * 0.5 - 0.25
        return operands

    return spoil


@pytest.mark.parametrize("name", [*LOGGED, *BACKWARD, "sink", "fp8", "backward with a sink", "finalized statistics"])
def test_every_operand_matters(device, name):
    with played(device, GRAPHS[name]) as graph:
        wiring = formula_of(graph.graph).wiring
        given = {
            uid: (node, port)
            for node in graph.graph.nodes
            for port, uid in node.ports
            if uid not in wiring.makers and graph.graph.by_uid[uid].on_device and node.name != "gen index"
        }
        # The oracle computes a norm's statistics anew, and lengths and pages have tests of their own.
        unread = ("Mean", "InvVariance", "sequence", "seqLenQ", "seedTensor", "offset")
        for uid, (node, port) in given.items():
            if port not in unread and graph.graph.by_uid[uid].dtype != "i32":
                assert graph.checked(spoil=scaled_operand(node, port)).wrong, (node.name, port)


def planted(operation, port, change, number=0):
    """Changes an operand of the node with this number among those of its kind."""

    def spoil_of(graph):
        node = [each for each in graph.nodes if each.name == operation][number]

        def spoil(each, operands):
            if each == node:
                operands[port] = change(operands)
            return operands

        return spoil

    return spoil_of


def without_last(values, axis):
    return values.index_fill(axis, torch.tensor(values.shape[axis] - 1), 0)


FAULTS = {
    "a dropped term of a product": (
        "built-matmul-gelu",
        planted("matmul", "matA", lambda o: without_last(o["matA"], 2)),
    ),
    "a dropped key": ("dropout", planted("matmul", "matB", lambda o: without_last(o["matB"], 2), 1)),
    "a dropped key in fp8": (
        "built-fp8",
        planted("matmul", "matB", lambda o: o["matB"] * (torch.arange(128) != 9).view(-1, 1), 1),
    ),
    "a dropped channel": ("built-conv-elu", planted("convolution forward", "W", lambda o: without_last(o["W"], 1))),
    "a dropped row of a norm": (
        "built-layernorm-bwd",
        planted("norm backward", "DY", lambda o: without_last(o["DY"], 0)),
    ),
    "a dropped term of a sum": ("reduction add", planted("reduction add", "X", lambda o: without_last(o["X"], 1))),
    "a shifted bias": ("built-matmul-gelu", planted("add", "B", lambda o: o["B"].roll(1, 2))),
    "a shifted diagonal": ("backward", planted("cmp ge", "B", lambda o: o["B"] - 1)),
    "a shifted length": ("built-paged-unified", planted("sdpa fwd", "seqLenKV", lambda o: o["seqLenKV"] - 1)),
    "a shifted mask of dropout": ("backward with dropout", planted("mul", "B", lambda o: o["B"].roll(1, 3), 1)),
    "the first item's length for all": (
        "built-ragged-unified",
        planted("sdpa fwd", "seqLenKV", lambda o: o["seqLenKV"][:1]),
    ),
    "swapped lengths": ("built-paged-unified", planted("sdpa fwd", "seqLenKV", lambda o: o["seqLenQ"])),
    "swapped page tables": ("built-paged-unified", planted("sdpa fwd", "pageTableV", lambda o: o["pageTableK"])),
    "pages in order": ("paged", planted("paged cache load", "pageTable", lambda o: o["pageTable"].sort(2).values)),
    "swapped keys and values": ("built-ragged-unified", planted("sdpa fwd", "V", lambda o: o["K"])),
    "swapped scale and bias": ("built-layernorm", planted("norm forward", "Scale", lambda o: o["Bias"])),
    "the wrong head of a group": ("sink", planted("matmul", "matB", lambda o: o["matB"].flip(1))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(device, fault):
    name, spoil_of = FAULTS[fault]
    with played(device, GRAPHS[name]) as graph:
        check = graph.checked(spoil=spoil_of(graph.graph))
    assert check.wrong, check
    assert abs(check.example.got - check.example.expected) > 0


@pytest.mark.parametrize("mode", ["sub", "div", "pow", "cmp_gt", "relu_bwd", "binary_select"])
def test_swapped_operands_are_found(device, mode):
    def swap(node, operands):
        if node.name == mode.replace("_", " "):
            other = "dY" if node.port("dY") else "B"
            operands["X"], operands[other] = operands[other], operands["X"]
        return operands

    with played(device, MADE[mode]) as graph:
        check = graph.checked(spoil=swap)
    assert check.bad > check.elements / 3


@pytest.mark.parametrize(("padded", "factor", "passes"), [(True, 1.5, True), (True, 0.7, False), (False, 1.5, False)])
def test_the_largest_value_may_be_larger_only_where_there_is_padding(device, padded, factor, passes):
    with played(device, forward_attention(dtype="e4m3", padded=padded)) as graph:
        spoil = planted("reduction amax", "X", lambda operands: operands["X"] * factor)(graph.graph)
        assert is_right(graph.checked(spoil=spoil)) == passes


def test_it_names_the_result_and_the_element(device):
    with played(device, BACKWARD["backward"]) as graph:
        graph.run()
        device.write(
            graph.bench.buffers["dk"].address + 2 * graph.bench.memory.tensors["dk"].strides[2] * 5, b"\x00\x47"
        )
        check = graph.check()
    assert (check.wrong, check.damaged_tensors, check.example.position) == (1, ("dk",), (0, 0, 5, 0))
    assert set(formula_of(BACKWARD["backward"]).results) == {"dq", "dk", "dv"}


def test_stray_writes_and_unwritten_results_are_found(device):
    with played(device, LOGGED["built-matmul-gelu"]) as graph:
        graph.bench.arm(graph.workspace)
        check = graph.check()
        assert check.unwritten == check.elements == 2 * 64 * 128
        graph.run()
        result = graph.bench.buffers["y"]
        device.write(result.address + result.size + 6, b"\0\0")
        device.write(graph.bench.buffers["4"].address + 1, b"\x7f")
        strays = graph.check().strays
    assert [tuple(each) for each in strays] == [("after a result", 2, result.size + 6), ("in an input", 1, 1)]


@pytest.mark.parametrize("name", [*BACKWARD, "alibi-row-bias", "backward with a sink"])
def test_a_backward_pass_is_given_its_own_forward_pass(device, name):
    """Then each row's weights add up to 1, less the sink's, and the gradients of its scores add up to 0."""
    with played(device, GRAPHS[name]) as graph:
        graph.run()
    wiring, values = formula_of(graph.graph).wiring, graph.oracle.values
    weights = next(node for node in wiring.after(wiring.scores) if node.name == "exp").port("Y")
    totals = values[weights].sum(3, True)
    seen = totals > 0
    if wiring.sink:
        totals += (values[wiring.sink.uid] - values[wiring.given_stats.uid]).exp()
    assert seen.float().mean() > 0.7
    assert (totals[seen] - 1).abs().max() < 1e-5
    of_scores = next(node for node in wiring.readers[weights] if node.name == "mul" and node.port("B") == weights)
    gradients = values[of_scores.port("Y")]
    if not wiring.sink:
        assert gradients.sum(3).abs().max() < 0.02 * gradients.abs().sum(3).max()


def test_a_large_graph_is_sampled_at_both_ends(device):
    graph, limits = BACKWARD["backward"], Limits(1 << 18, 10**9)
    with played(device, graph, limits) as sampled:
        check = sampled.checked()
        assert (check.damaged, 0 < check.sampled < 0.6) == (False, True), check
        last = sampled.bench.buffers["dq"]
        device.write(last.address + last.size - 2, b"\x00\x47")
        assert sampled.check().example.position == (1, 3, 39, 31)


def test_a_sum_of_too_many_elements_is_left_out_and_named(device):
    with played(device, MADE["fp8"], Limits(1 << 18, 10**8, 6 * 10**10)) as graph:
        check = graph.checked()
    assert (check.damaged, len(check.left_out)) == (False, 2)


@pytest.mark.parametrize(
    "features", [{"dtype": "e4m3"}, {"padded": True, "page": 64}, {"padded": True, "ragged": True}]
)
def test_a_huge_graph_takes_no_more_memory_than_its_tensors(features):
    graph = drawn(DrawnAttention(4, 16, 4, 32768, 32768, 128, causal=True, **features)).graph
    schedule = Schedule(formula_of(graph), Limits.of(graph))
    assert schedule.is_sampled
    assert CELL_BYTES * (schedule.cells + sum(math.prod(step.shape) for step in schedule.kept)) <= graph.bytes


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (BY_HAND["concat"], "the node concat"),
        (BY_HAND["experts"], "the node moe grouped matmul"),
        (BY_HAND["quantize"], "a stored tensor of the type e8m0"),
        (
            MADE["abs"].but(nodes=(Node.of("POINTWISE", {"X": 1, "Y": 1}, pointwiseMode="CUDNN_POINTWISE_ABS"),)),
            "overwrites",
        ),
        (
            MADE["add"].but(
                tensors=tuple(each._replace(shape=(2, 16, 9, 6 + each.uid)) for each in MADE["add"].tensors)
            ),
            "do not fit together",
        ),
        (forward_attention(kept=1.5), "random numbers"),
    ],
)
def test_it_says_what_has_no_reference(device, graph, reason):
    with ExitStack() as cleanup:
        assert GraphBench(device, graph, cleanup, None).unchecked == lacking_in(graph)
    assert reason in lacking_in(graph)


def test_a_gpu_that_is_slow_in_double_precision_gets_less_work():
    def work(speed):
        schedule = Schedule(formula_of(graph), Limits.of(graph, speed))
        return sum(piece.work for pieces in schedule.results.values() for piece in pieces)

    graph = drawn(DrawnAttention(4, 16, 4, 2048, 2048, 128, padded=True, page=64)).graph
    assert work(0.02) < work(1) / 10
    with pytest.raises(NoReferenceError, match="so large a graph on this GPU"):
        work(0.0001)


def damaged(graph, random):
    """As a log or a case file may hold it, with one thing changed."""
    tensors, nodes = list(graph.tensors), list(graph.nodes)
    at, of = random.randrange(len(tensors)), random.randrange(len(nodes))
    tensor, node, axis = tensors[at], nodes[of], random.randrange(len(tensors[at].shape))

    def changed(items, place, value):
        return (*items[:place], value, *items[place + 1 :])

    port, setting = random.randrange(len(node.ports)), random.randrange(len(node.settings) or 1)
    name = node.settings[setting][0] if node.settings else "axis"
    odd = random.choice((0, -1, 7, 2.5, math.inf, "text", (), (1, 2, 3, 4), ((1, 0),)))
    tensors[at], nodes[of] = random.choice((
        (tensor._replace(shape=changed(tensor.shape, axis, random.choice((0, 1, 2, 3, 2 * tensor.shape[axis])))), node),
        (tensor._replace(strides=changed(tensor.strides, axis, random.choice((0, 1, 5)))), node),
        (tensor._replace(shape=tensor.shape[:axis], strides=tensor.strides[:axis]), node),
        (tensor._replace(dtype=random.choice(("i8", "i32", "f64", "e5m2", "bool"))), node),
        (tensor._replace(virtual=not tensor.virtual, by_value=False), node),
        (tensor._replace(ragged_offset=random.choice(tensors).uid), node),
        (tensor, node._replace(ports=node.ports[:port] + node.ports[port + 1 :])),
        (tensor, node._replace(ports=changed(node.ports, port, (node.ports[port][0], tensor.uid)))),
        (tensor, node._replace(settings=changed(node.settings, setting, (name, odd)))),
    ))  # fmt: skip
    return graph.but(tensors=tuple(tensors), nodes=tuple(nodes))


@pytest.mark.parametrize("name", [*IN_PIECES[::3], "built-ragged-unified", "built-batchnorm"])
def test_a_damaged_graph_is_computed_or_said_to_have_no_reference(host, name):
    random = Random(name)
    for graph in (damaged(GRAPHS[name], random) for _ in range(12)):
        with ExitStack() as cleanup:
            bench = GraphBench(host, graph, cleanup, lambda *_: "there is no cuDNN")
            bench.prepare()
            if not bench.unchecked:
                bench.arm(workspace := Buffer(host, cleanup, 0))
                check = bench.inspect(workspace, ())[0]
                assert check.bad or not check.informative or check.left_out  # nothing was written
            assert lacking_in(graph) in (None, bench.unchecked)


def test_every_drawn_graph_has_a_reference():
    graphs = [samples.random_problem(Random(number), {}, Environment(sm=90)) for number in range(150)]
    assert not any(map(lacking_in, graphs))
    assert {"NORM_BACKWARD", "PAGED_CACHE_LOAD", "SDPA_FWD"} <= {
        node.operation for each in graphs for node in each.nodes
    }


def stored_by_the_general_reference(device, cleanup, whole, fast):
    """Computes the results from the fast bench's own inputs, into its own buffers."""
    general = GraphBench(device, whole.graph, cleanup, None)
    fast.prepare()
    workspace = Buffer(device, cleanup, 0)
    fast.arm(workspace)
    for name, tensor in whole.arguments.items():
        general.pointers[str(tensor.uid)] = general._evaluator._addresses[tensor.uid] = fast.pointers[name]
    for name in general.results:
        general.compare(name, Action.STORE)
    return fast.inspect(workspace, ())[0]


@pytest.mark.parametrize("pass_", ["fwd", "dgrad", "wgrad"])
@pytest.mark.parametrize("flags", [{"stride": 2, "groups": 2, "layout": "nhwc"}, {"dilation": 2, "pad": 2}])
def test_it_agrees_with_the_reference_for_convolutions(device, pass_, flags):
    (conv,) = convolution(shape="2,8,9,7", dtype="f32", api="graph", pass_=pass_, **flags)
    with ExitStack() as cleanup:
        check = stored_by_the_general_reference(
            device, cleanup, conv_graphs.graph_of(conv), ConvBench(device, conv, cleanup)
        )
    assert (is_right(check), check.max_error) == (True, 0), check


@pytest.mark.parametrize("pass_", ["fwd", "bwd"])
@pytest.mark.parametrize("flags", [{}, {"mask": "causal", "window": 9, "kv_heads": 2}, {"bias_shape": "1,4,40,40"}])
def test_it_agrees_with_the_reference_for_attention(device, pass_, flags):
    (layer,) = attention(shape="2,4,40,32", dtype="f16", pass_=pass_, **flags)
    whole = graph_of(layer, 91900)
    with ExitStack() as cleanup:
        check = stored_by_the_general_reference(
            device, cleanup, whole, AttentionBench(device, layer, whole, cleanup, None)
        )
    assert is_right(check), check
