"""The logs in tests/data/graphs, and the graphs in them."""

import lzma

from cudnndiag.graph.from_json import graph_in
from cudnndiag.ops.registry import readers
from tests.support import DATA

BUILT = sorted(file.name.removesuffix(".log.xz") for file in (DATA / "graphs").glob("built-*"))
FINISHED = [
    "attention-9.14",
    "attention-dropout",
    "attention-inference",
    "attention-mask-cross",
    "jax-attention-window",
]


def log_text(name):
    return lzma.decompress((DATA / "graphs" / f"{name}.log.xz").read_bytes()).decode()


def graphs_in(text):
    """Each distinct one, as it was built."""
    lines = (line for line in text.splitlines() if "type=json" in line and '"engine"' not in line)
    return list(dict.fromkeys(map(graph_in, lines)))


def recognise_nothing(monkeypatch):
    """So that attention stays a plain graph."""
    for reader in readers():
        monkeypatch.setattr(reader, "recognise", lambda graph: None)
