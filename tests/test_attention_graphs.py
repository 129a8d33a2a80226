"""The graphs that we build for attention, against the real cuDNN and against what PyTorch gave it."""

from collections import Counter

import pytest

from cudnndiag.core.cudnn.status import version_number
from cudnndiag.core.settings import Settings
from cudnndiag.live.session import Session
from cudnndiag.ops.attention.graphs import graph_of
from tests.support.graphs import graphs_in, log_text
from tests.test_attention import passes_of, random_cases
from tests.test_check import other_cudnn

LOGGED = {
    "attention-inference": ("--shape 2,4,128,64 --dtype f16 --pass fwd", 91900),
    "attention-dropout": ("--shape 2,4,128,64 --dropout 0.1", 91900),
    "attention-mask-cross": ("--shape 2,4,256,40 --kv-length 77 --bias-shape 2,1,256,77", 91900),
    "attention-9.14": ("--shape 2,8,500,128 --kv-heads 2 --mask causal", 91400),
}


def without_uids(graph):
    """Each node with its tensors, and with the kinds of the other nodes that touch each."""

    def described(uid):
        tensor = graph.by_uid[uid]
        users = sorted((node.name, name) for node in graph.nodes for name, port in node.ports if port == uid)
        return tensor.dtype, tensor.shape, tensor.strides, tensor.virtual, tensor.by_value, tuple(users)

    return Counter(
        (node.operation, node.settings, tuple((name, described(uid)) for name, uid in node.ports))
        for node in graph.nodes
    )


@pytest.mark.parametrize("name", LOGGED)
def test_our_graphs_are_those_of_pytorch(name):
    flags, version = LOGGED[name]
    for attention, logged in zip(passes_of(flags), graphs_in(log_text(name)), strict=True):
        ours, theirs = without_uids(graph_of(attention, version).graph), without_uids(logged)
        assert (list(ours - theirs), list(theirs - ours)) == ([], [])


@pytest.mark.parametrize("older", [None, "9.14.0"])
def test_cudnn_finalizes_them(tmp_path, older):
    with Session(Settings(target="h200", cudnn=older and str(other_cudnn(older)))) as session:
        version = version_number(session.environment.cudnn_version)
        cases = random_cases(5, 25)
        graphs = {graph_of(case, version).graph for case in cases}
        graphs |= {graph_of(passes_of("--shape 2,4,64,64 --dropout 0.5")[0], version, dump_mask=True).graph}
        for graph in graphs:
            session.run(graph, traced=True)
        session.save_trace(tmp_path / "cudnn.log")
    finalized = [without_uids(graph) for graph in graphs_in((tmp_path / "cudnn.log").read_text()) if graph]
    assert [graph for graph in graphs if without_uids(graph) not in finalized] == []
