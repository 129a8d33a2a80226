"""A self-contained C program that gives cuDNN the same graph and inputs as a replay does."""

from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.graph import c_source
from cudnndiag.graph.graph import Graph
from cudnndiag.graph.templates import template_at
from cudnndiag.ops.graph.repro_parts import Dialect, helpers, parts_of
from cudnndiag.ops.scripts import OF_CHECKED_VALUES

_C = Dialect("Array {} = {};", "POINTWISE({name}, {shape}, {value});", "AT({})", "five({})", "{};", "nothing")


def program(graph: Graph, attempt: Attempt, about: list[str]) -> str:
    parts = parts_of(graph, attempt, _C)
    numbers = (
        f"{{&{name}, {uid}, {len(each.pattern)}, {c_source.literal((each.pattern, *each[1:]))}}},"
        for (name, uid), each in parts.numbers.items()
    )
    return template_at(data_of("graph") / "repro.c.in", parts.switches).substitute(
        about=c_source.comment([*about, *parts.notes]),
        exit_codes=OF_CHECKED_VALUES,
        harness=c_source.harness(),
        graph_api=c_source.graph_api(),
        graph=c_source.graph_definition("graph", parts.graph, insists=attempt.outcome == "refused"),
        masking=parts.masking and c_source.graph_definition("masking", parts.masking),
        mask=parts.masking and parts.masking.roles["kept"],
        steering="\n    ".join(numbers),
        spreads="\n    ".join(f"{{{c_source.literal((uid, *each))}}}," for uid, each in parts.spreads.items()),
        helpers="\n".join(f"static inline double {name}(double x) {{ return {value}; }}" for name, value in helpers()),
        before="\n    ".join(parts.before),
        after="\n    ".join(parts.after),
    )
