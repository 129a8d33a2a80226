"""The operations, each a folder of `ops/`. A part of one is imported by name when it is first needed."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from cudnndiag.core.options import Syntax
    from cudnndiag.core.subjects import Problem, Subject
    from cudnndiag.logs.reader import Reader
    from cudnndiag.ops.interface import LayerOperation, Operation, RunnableOperation


class Registration(NamedTuple):
    key: str  # of its list in a JSON report
    has_command: bool = False  # users describe it with flags


# A record of a log is offered to them in this order, and a pasted text in the reverse order.
OPERATIONS = {
    "conv": Registration("convolutions", has_command=True),
    "attention": Registration("attentions", has_command=True),
    "graph": Registration("graphs"),
    "calls": Registration("calls"),
}
WITH_COMMANDS = tuple(name for name, registration in OPERATIONS.items() if registration.has_command)


@cache
def part_of(name: str, module: str, attribute: str) -> Any:
    return getattr(import_module(f"cudnndiag.ops.{name}.{module}"), attribute)


@cache
def readers() -> tuple["Reader", ...]:
    return tuple(part_of(name, "reader", "READER") for name in OPERATIONS)


def syntax_named(name: str) -> "Syntax[Any]":
    return cast("Syntax[Any]", part_of(name, "command", "SYNTAX"))


def operation_named(name: str) -> "Operation[Any]":
    if not name:
        from cudnndiag.ops.interface import Operation

        return Operation()
    return cast("Operation[Any]", part_of(name, "operation", "OPERATION"))


def operation_of(subject: "Subject") -> "Operation[Any]":
    return operation_named(subject.kind)


def runnable(problem: "Problem") -> "RunnableOperation[Any, Any]":
    return cast("RunnableOperation[Any, Any]", operation_of(problem))


def layer_named(name: str) -> "LayerOperation[Any, Any]":
    """For one of `WITH_COMMANDS`."""
    return cast("LayerOperation[Any, Any]", operation_named(name))
