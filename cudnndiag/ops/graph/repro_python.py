"""A script that gives cuDNN the same graph and inputs as a replay does."""

from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.graph import python_source
from cudnndiag.graph.graph import Graph
from cudnndiag.graph.templates import template_at
from cudnndiag.ops.graph.repro_parts import Dialect, helpers, parts_of
from cudnndiag.ops.scripts import script

_PYTHON = Dialect("{} = {}", "{name} = spread({shape}, {value})", "{}", "({})", "{}", "None")


def program(graph: Graph, attempt: Attempt, about: list[str]) -> str:
    parts = parts_of(graph, attempt, _PYTHON)
    code = template_at(data_of("graph") / "script.py.in", parts.switches).substitute(
        graph_api=python_source.graph_api(),
        graph=python_source.graph_definition("graph", parts.graph, attempt.outcome == "refused"),
        masking=parts.masking and python_source.graph_definition("masking", parts.masking),
        mask=parts.masking and parts.masking.roles["kept"],
        steering="\n    ".join(f"({name}, {uid}): {tuple(each)}," for (name, uid), each in parts.numbers.items()),
        spreads="\n    ".join(f"{uid}: {tuple(each)}," for uid, each in parts.spreads.items()),
        helpers="\n\n\n".join(f"def {name}(x):\n    return {value}" for name, value in helpers()),
        before="\n    ".join(parts.before),
        after="\n    ".join(parts.after),
    )
    return script([*about, *parts.notes], code)
