"""Calls, as the rest of cudnndiag sees them."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.subjects import Subject
from cudnndiag.ops.calls import rules, wording
from cudnndiag.ops.calls.call import Call, Operand
from cudnndiag.ops.calls.records import LENGTHS
from cudnndiag.ops.interface import Operation

# These follow a batch's contents, and would give every step of a training run an entry of its own.
_PER_BATCH = (*LENGTHS, "maxLabelLength", "maxInputLength")


class CallOperation(Operation[Call]):
    def identity(self, subject: Call) -> Subject:
        settings = tuple(each for each in subject.settings if each[0] not in _PER_BATCH and "SpaceSize" not in each[0])
        return replace(subject, settings=settings, nulls=())

    def outline(self, subject: Call, assumed: Collection[str] = ()) -> str:
        return wording.outline(subject)

    def pass_name(self, subject: Call, assumed: Collection[str] = ()) -> str:
        return subject.function or subject.operation or ""

    def to_json(self, subject: Call, assumed: Collection[str] = ()) -> dict[str, Any]:
        return wording.to_json(subject)

    def may_be(self, logged: Call, said: Subject) -> bool:
        if not isinstance(said, Call):
            return False
        return said.operation == logged.operation and said.function in (None, logged.function)

    def explain(self, subject: Call, attempt: Attempt, environment: Environment) -> list[Finding]:
        return rules.explain(subject, attempt)

    def hooked(self, description: Mapping[str, Any]) -> list[Subject]:
        shape = description["shape"]
        return [Call(operation=description["operation"], tensors=(Operand("x", tuple(shape)),) if shape else ())]

    def layer_of(self, subject: Call) -> Hashable:
        """Only batch norms are told apart by their sizes, which PyTorch fills up with axes of size 1."""
        x = subject.tensor("x") if subject.operation == "batch-norm" else None
        return subject.operation, x and (*x.shape[:2], prod(x.shape[2:]))

    def ways_out(self, subject: Call, finding: Finding) -> list[Fix]:
        if not subject.facts.get("in_pytorch") or finding.category not in ("limit", "dtype", "layout", "undetermined"):
            return []
        switch = "with torch.backends.cudnn.flags(enabled=False): ..."
        summary = f"turn cuDNN off for {subject.noun}; the framework's own kernel may be slower"
        return [Fix(summary, pytorch=switch, is_way_out=True)]


OPERATION = CallOperation()
