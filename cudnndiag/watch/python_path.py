"""The hook is found through PYTHONPATH, which launch scripts read too. This keeps it from changing what they do.

Where the variable was empty, `lib:$PYTHONPATH` puts the current folder on the path, and `${PYTHONPATH:-src}` puts
`src` there. With our entry in the variable they do neither, so the hook puts in its own place what they would have.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_DEFAULT = re.compile(r"\$\{PYTHONPATH:?[-=]([^}]{0,500})\}")
_CURRENT_FOLDER = re.compile(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`")
_ONLY_IF_SET = re.compile(r"\$\{PYTHONPATH:?\+:?(?:\$PYTHONPATH|\$\{PYTHONPATH\}):?\}")
_AS_AN_ENTRY = re.compile(r"""(?<=[=:"'\s])(?:\$PYTHONPATH|\$\{PYTHONPATH\}|\$\(PYTHONPATH\))(?![^:"'\s;&)])""")
_SET_ANEW = re.compile(r"\bPYTHONPATH *:?=|\bPYTHONPATH\+=[\"']?:|\b(?:export|unset) PYTHONPATH\b(?! *[+?])")
_TESTED = re.compile(r"(?:\[ |\b(?:test|case|cd) )[^\n;&|]{0,80}\$\{?PYTHONPATH\b")
_MENTIONED = re.compile(r"\$[{(]?PYTHONPATH\b|\bPYTHONPATH *[+?]=|-v PYTHONPATH\b")
_AS_A_FOLDER = re.compile(r"""\$\{?PYTHONPATH\}?["']?/|\bcd ["']?\$\{?PYTHONPATH\b""")


class StandIn(NamedTuple):
    """The entries that take the place of ours. An empty one is the current folder."""

    alone: Sequence[str] = ()  # where the variable reaches Python as we set it
    among_others: Sequence[str] = ()
    as_a_last_resort: Sequence[str] = ()  # also where it was extended, but behind all others so that they hide nothing


def stand_in(shell_code: str, variables: Mapping[str, str]) -> StandIn | None:
    """None where a script might take another course for our entry, so that it must not be set."""
    if _AS_A_FOLDER.search(shell_code):
        return None
    if variables.get("PYTHONPATH"):
        return StandIn()
    defaults = {each.strip("\"'") for each in _DEFAULT.findall(shell_code)}
    rest, conditionals = _ONLY_IF_SET.subn("", _DEFAULT.sub("$PYTHONPATH", shell_code))
    rest, entries = _AS_AN_ENTRY.subn("", _SET_ANEW.sub("=", rest))
    if _TESTED.search(shell_code) or _MENTIONED.search(rest) or len(defaults - {""}) > 1:
        return None
    if default := next(filter(None, defaults), None):
        # The script's current folder is Python's only if it never changes.
        if not re.search(r"\b(?:cd|pushd)\b", shell_code):
            default = _CURRENT_FOLDER.sub(".", default)
        if re.search(r"[$`~]", default):
            return None
        return StandIn(alone=default.split(":"), among_others=default.split(":"))
    if entries or "PYTHONPATH+=" in shell_code:
        return StandIn(among_others=[""])
    # Whatever else extends the variable, such as a launcher in Python, may or may not leave an empty entry.
    return StandIn() if conditionals else StandIn(as_a_last_resort=[""])
