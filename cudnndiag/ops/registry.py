"""Loads the parts of the operations in this package, each when it is first needed."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from cudnndiag.core.errors import InputError
from cudnndiag.core.kinds import KINDS

if TYPE_CHECKING:
    from cudnndiag.core.options import Syntax
    from cudnndiag.core.subjects import Subject
    from cudnndiag.logs.reader import Reader
    from cudnndiag.ops.interface import Operation, Samples, Simplifier


def _module(kind: str, name: str) -> Any:
    return import_module(f"{__package__}.{kind}.{name}")


@cache
def part_of(kind: str, module: str, attribute: str) -> Any:
    return getattr(_module(kind, module), attribute)


@cache
def operation_of_kind(kind: str) -> "Operation":
    """A subject that no operation claims has the empty kind, and gets every default."""
    from cudnndiag.ops.interface import Operation  # --help and the child load this module, and need none of that

    return cast(Operation, part_of(kind, "operation", "OPERATION")) if kind else Operation()


def operation_of(subject: "Subject") -> "Operation":
    return operation_of_kind(subject.kind)


def has_reference(subject: "Subject") -> bool:
    return operation_of(subject).rules.has_reference(subject)


def hooked_passes(kind: str, options: Mapping[str, Any]) -> list["Subject"]:
    try:
        return list(operation_of_kind(kind).hooked(options))
    except InputError:  # a type or a rank that cuDNN has no such layer of
        return []


@cache
def readers() -> tuple["Reader", ...]:
    return tuple(part_of(kind, "reader", "READER") for kind in KINDS)


def syntax_named(kind: str) -> "Syntax[Any]":
    return cast("Syntax[Any]", part_of(kind, "command", "SYNTAX"))


def samples_of(kind: str) -> "Samples":
    return cast("Samples", _module(kind, "samples"))


def simplifier_of(kind: str) -> "Simplifier":
    return cast("Simplifier", _module(kind, "simplify"))
