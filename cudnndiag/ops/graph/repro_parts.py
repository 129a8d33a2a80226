"""What a graph's programs in C and in Python have in common: the inputs and the reference of a replay."""

import math
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cudnndiag.core.dtypes import ALL_DTYPES, bits_of
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.graph.graph import Graph, GraphWithRoles
from cudnndiag.ops.graph import inputs
from cudnndiag.ops.graph.attentions import mask_source_of
from cudnndiag.ops.graph.reference import steps
from cudnndiag.ops.graph.reference.formula import Formula, Target, formula_of
from cudnndiag.ops.graph.reference.pieces import piece_of
from cudnndiag.ops.graph.reference.steps import NoReferenceError, Step, whole
from cudnndiag.ops.graph.steering import Numbers, steering
from cudnndiag.ops.graph.wiring import Wiring

_KERNELS = Path(__file__).parent / "device/kernels.cu"
# A program computes whole tensors on the host, in about a minute and 4 GB at the most.
_MOST_WORK, _MOST_ELEMENTS = 10**11, 1 << 29
# The share of a result's largest value that rounding may take, by the bits of the graph's narrowest floating type.
_ALLOWED = {8: 0.25, 16: 0.04}
_ALLOWED_OTHERWISE = 0.01


class Dialect(NamedTuple):
    """Formats. All else is written alike in both languages."""

    assign: str
    pointwise: str
    element: str  # of an operand, inside `pointwise`
    numbers: str
    statement: str
    nothing: str


class Parts(NamedTuple):
    graph: GraphWithRoles
    masking: GraphWithRoles | None  # the graph that writes dropout's mask
    numbers: dict[tuple[str, int], Numbers]  # by the name of a graph and a uid
    spreads: dict[int, inputs.Spread]
    before: list[str]  # statements that store what a forward pass would have given
    after: list[str]  # statements that count wrong elements
    unchecked: str | None
    notes: list[str]

    @property
    def switches(self) -> dict[str, object]:
        """Which sections of a template apply."""
        return {"checked": not self.unchecked, "unchecked": self.unchecked, "dropout": self.masking}


@cache
def helpers() -> list[tuple[str, str]]:
    """The name and the expression of each function of x that the pointwise modes use."""
    return re.findall(r"double (\w+)\(double x\) \{ return (.*); \}", _KERNELS.read_text(encoding="utf-8"))


@cache
def _expressions() -> dict[str, str]:
    return dict(re.findall(r"case (\w+): return (.*);", _KERNELS.read_text(encoding="utf-8")))


def _number(value: float) -> str:
    text = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(repr(float(value)), repr(float(value)))
    return f"({text})" if text.startswith("-") else text


class _Writer:
    def __init__(self, dialect: Dialect, mask_uid: int | None) -> None:
        self._dialect, self._mask_uid = dialect, mask_uid
        self._names: dict[Step, str] = {}
        self.elements = self.work = 0

    def statements(self, target: Target, call: str, *more: object) -> Iterator[str]:
        for step in piece_of(target.step, whole(target.step.shape), self._names, target.starts).places:
            if step not in self._names:
                self._names[step] = f"s{len(self._names) + 1}"
                self.elements += math.prod(step.shape)
                self.work += math.prod(step.shape) * step.cost
                yield self._statement(step)
        starts = self._names[target.starts] if target.starts else self._dialect.nothing
        words = f"stored({target.tensor.uid})", starts, self._names[target.step], *map(str, more)
        yield self._dialect.statement.format(f"{call}({', '.join(words)})")

    def _listed(self, numbers: tuple[int, ...]) -> str:
        return self._dialect.numbers.format(", ".join(map(str, steps.padded(numbers))))

    def _statement(self, step: Step) -> str:
        name, shape = self._names[step], self._listed(step.shape)
        if isinstance(step, steps.Pointwise) and step.mode != "GEN_INDEX":
            return self._dialect.pointwise.format(name=name, shape=shape, value=self._expression(step))
        function, *words = self._call(step, [self._names[each] for each in step.operands])
        return self._dialect.assign.format(name, f"{function}({', '.join((shape, *words))})")

    def _expression(self, step: steps.Pointwise) -> str:
        words = {f"p[{place}]": _number(each) for place, each in enumerate(step.parameters)}
        for name, each in zip("xbt", step.operands, strict=False):
            if isinstance(each, steps.Constant):
                words[name] = _number(each.value)
            elif any(1 < part < size for part, size in zip(each.shape, step.shape, strict=True)):
                raise NoReferenceError("operands that groups of elements share in a printed program")
            else:
                words[name] = self._dialect.element.format(self._names[each])
        return re.sub(r"p\[\d]|\b[xbt]\b", lambda match: words.get(match[0], "0"), _expressions()[step.mode])

    def _call(self, step: Step, operands: list[str]) -> tuple[str, ...]:
        match step:
            case steps.Read():
                tensor = "dropout_mask()" if step.tensor.uid == self._mask_uid else f"stored({step.tensor.uid})"
                return "read_tensor", tensor, step.mode or "PLAIN", *(operands or [self._dialect.nothing])
            case steps.Pointwise():
                return "counted", str(step.axis)
            case steps.Reduction():
                return "reduced", step.mode, *operands, self._listed(step.terms)
            case steps.View():
                return "viewed", *operands, self._listed(step.strides), self._listed(step.source_strides)
            case steps.Product():
                return "product", *operands, str(step.rows)
            case steps.Convolution():
                window = (self._listed(each) for each in (step.window.stride, step.window.pad, step.window.dilation))
                return "convolved", step.mode, *operands, *window, str(int(step.flips))
        raise NoReferenceError("resampling in a printed program")


def _allowed(formula: Formula, name: str, attempt: Attempt) -> float:
    """A fault that the replay's own bounds found can be smaller than what is usually allowed."""
    graph, check = formula.wiring.graph, attempt.check
    narrowest = min((bits_of(each.dtype) for each in graph.tensors if not ALL_DTYPES[each.dtype].integer), default=32)
    allowed = _ALLOWED.get(narrowest, _ALLOWED_OTHERWISE)
    if check and check.wrong and check.peak and name in check.damaged_tensors:
        return float(f"{min(allowed, check.max_error / check.peak / 2):.2g}")
    return allowed


def _reference(formula: Formula, attempt: Attempt, dialect: Dialect) -> tuple[list[str], list[str]]:
    writer = _Writer(dialect, formula.dropout.port("Y") if formula.dropout else None)
    before = [line for target in formula.derived for line in writer.statements(target, "store")]
    after = [
        line
        for name, target in formula.results.items()
        for line in writer.statements(
            target, "compare", f'"{name}"', _allowed(formula, name, attempt), int(target.or_more)
        )
    ]
    if writer.work > _MOST_WORK or writer.elements > _MOST_ELEMENTS:
        raise NoReferenceError("so large a graph in a printed program")
    return before, after


def parts_of(graph: Graph, attempt: Attempt, dialect: Dialect) -> Parts:
    wiring = Wiring(inputs.with_assumed_scalars(graph))
    as_attempted = GraphWithRoles(wiring.graph, {})
    if attempt.id is not None:
        as_attempted = as_attempted.pinned(
            attempt.id, attempt.knobs or (graph.knobs if attempt.id == graph.engine else ())
        )
    numbers = {("graph", uid): each for uid, each in steering(wiring).items()}
    try:
        formula = formula_of(graph)
        before, after = _reference(formula, attempt, dialect)
    except NoReferenceError as error:
        note = (
            f"It runs the logged graph with {inputs.assumptions(graph, False)}, and there is no reference for {error}."
        )
        note += " So it shows a refusal, a crash or a hang, but no wrong values."
        return Parts(as_attempted, None, numbers, {}, [], [], str(error), _wrapped(note))
    masking = None
    if formula.dropout:
        masking, given = mask_source_of(wiring.graph, formula.dropout)
        numbers |= {("masking", masking.roles[role]): Numbers(tuple(each)) for role, each in given.items()}
    spreads = {uid: each for uid, each in inputs.spreads(wiring).items() if ("graph", uid) not in numbers}
    note = f"A log holds no values, so it runs the logged graph with {inputs.assumptions(graph, True)}."
    note += " It computes the same graph in double precision, where NaN marks what is not defined, and compares."
    return Parts(as_attempted, masking, numbers, spreads, before, after, None, _wrapped(note))


def _wrapped(note: str) -> list[str]:
    return ["", *textwrap.wrap(note, 116)]
