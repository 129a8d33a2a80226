"""The public interface as data. `python -m tests.support.interface` prints it, to be stored with a release.

Its Python names are those that the manual's tables show, and no others.
"""

import json
import re

from cudnndiag.cli.main import cli
from tests.support import ROOT


def documented_names():
    """The parameters of each function, and the attributes of each class."""
    manual = (ROOT / "docs/json-and-python.md").read_text().partition("## Python")[2]
    calls = re.findall(r"^\| `(\w+)\((.*?)\)` \|", manual, re.MULTILINE)
    classes = re.findall(r"^\| `(\w+)` \| (.*) \|$", manual.partition("| Class |")[2], re.MULTILINE)
    return {
        **{name: re.findall(r"(?<![*\w])\w+", parameters) for name, parameters in calls},
        **{name: re.findall(r"`(\w+)", attributes) for name, attributes in classes},
    }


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
        "python": documented_names(),
    }


if __name__ == "__main__":
    from cudnndiag.core.resources import table

    print(json.dumps(interface(table("findings")), indent=1))
