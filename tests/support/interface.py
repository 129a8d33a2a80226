"""The public interface as data. `python -m tests.support.interface` prints it, to be stored with a release."""

import dataclasses
import inspect
import json

import cudnndiag
from cudnndiag.cli.main import cli


def _names(thing):
    if not inspect.isclass(thing):
        return list(inspect.signature(thing).parameters)
    fields = (
        [field.name for field in dataclasses.fields(thing) if field.repr] if dataclasses.is_dataclass(thing) else []
    )
    return sorted({*fields, *(name for name in dir(thing) if not name.startswith("_"))})


def interface(codes):
    return {
        "flags": {
            name: sorted(flag for each in command.params for flag in each.opts if flag.startswith("-"))
            for name, command in cli.commands.items()
        },
        "codes": {
            category: sorted(code for code, entry in codes.items() if entry["category"] == category)
            for category in sorted({entry["category"] for entry in codes.values()})
        },
        "python": {name: _names(getattr(cudnndiag, name)) for name in cudnndiag.__all__ if name != "InputError"},
    }


if __name__ == "__main__":
    from cudnndiag.core.resources import table

    print(json.dumps(interface(table("findings")), indent=1))
