"""Problems as the commands that run them, and back."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from cudnndiag.core.errors import InputError
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import commas
from cudnndiag.ops.registry import WITH_COMMANDS, syntax_named

# These say where a problem runs, and not what it is.
_OF_THE_MACHINE = ("cudnn", "python", "target", "device", "timeout")


def layer_key(problem: Problem) -> Problem:
    """What the passes of one layer have in common."""
    return syntax_named(problem.kind).layer_key(problem) if problem.kind in WITH_COMMANDS else problem


def layers_of(problems: Iterable[Problem]) -> list[list[Problem]]:
    """The passes that have a command, grouped so that one command runs each group."""
    layers: dict[Problem, list[Problem]] = {}
    for problem in problems:
        if problem.kind in WITH_COMMANDS:
            layers.setdefault(layer_key(problem), []).append(problem)
    return list(layers.values())


def options_of(layer: Sequence[Problem]) -> dict[str, Any]:
    return syntax_named(layer[0].kind).options_of(layer)


def command_of(problems: Iterable[Problem], context: Sequence[str] = ()) -> str:
    """`context` holds further words, quoted already. Empty for an operation without a command."""
    return " && ".join(
        " ".join(["cudnndiag", layer[0].kind, *_flags(layer), *context]) for layer in layers_of(problems)
    )


def _flags(layer: Sequence[Problem]) -> list[str]:
    words = []
    for name, value in options_of(layer).items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name} {choice}" for choice in value]
        else:
            words.append(f"--{name} {commas(value) if isinstance(value, tuple) else value}")
    return words


def problems_in(command: str) -> list[Problem]:
    """What one printed command runs, in whatever order and spelling it has its flags. Raises `InputError`."""
    _, name, *words = shlex.split(command)
    if name not in WITH_COMMANDS:
        raise InputError(f"cudnndiag {name} describes no operation.")
    syntax, given = syntax_named(name), dict[str, Any]()
    remaining = iter(words)
    for word in remaining:
        flag = word.removeprefix("--")
        option = syntax.options.get(flag)
        value = next(remaining, None) if flag in _OF_THE_MACHINE or (option and option.example) else True
        if flag not in _OF_THE_MACHINE:
            given[flag] = [*given.get(flag, ()), value] if option and option.repeatable else value
    return list(syntax.describe(given))
