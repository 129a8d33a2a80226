"""Reads the shell scripts that a command runs: what they do with PYTHONPATH, and whether they lose an exit code.

The hook is found through PYTHONPATH. Where that was empty, `lib:$PYTHONPATH` puts the current folder on the path, and
`${PYTHONPATH:-src}` puts `src` there. With our entry in the variable they do neither, so the hook puts in its own place
what they would have.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

_MOST_SCRIPTS, _LONGEST_SCRIPT = 50, 1 << 18
_WORD = re.compile(r"[\w./~+-]{1,300}")
_SHELL = re.compile(r"(?:ba|z|da|k)?sh")
_SHELL_SCRIPT = re.compile(r"(?:^|/)[mM]akefile$|\.(?:(?:ba|z)?sh|sbatch|slurm|env|mk)$")
_SHELL_LINE = re.compile(rf"#![^\n]{{0,80}}\b{_SHELL.pattern}\b")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_DEFAULT = re.compile(r"\$\{PYTHONPATH:?[-=]([^}]{0,500})\}")
_CURRENT_FOLDER = re.compile(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`")
_ONLY_IF_SET = re.compile(r"\$\{PYTHONPATH:?\+:?(?:\$PYTHONPATH|\$\{PYTHONPATH\}):?\}")
_AS_AN_ENTRY = re.compile(r"""(?<=[=:"'\s])(?:\$PYTHONPATH|\$\{PYTHONPATH\}|\$\(PYTHONPATH\))(?![^:"'\s;&)])""")
_SET_ANEW = re.compile(r"\bPYTHONPATH *:?=|\bPYTHONPATH\+=[\"']?:|\b(?:export|unset) PYTHONPATH\b(?! *[+?])")
_TESTED = re.compile(r"(?:\[ |\b(?:test|case|cd) )[^\n;&|]{0,80}\$\{?PYTHONPATH\b")
_MENTIONED = re.compile(r"\$[{(]?PYTHONPATH\b|\bPYTHONPATH *[+?]=|-v PYTHONPATH\b")
_AS_A_FOLDER = re.compile(r"""\$\{?PYTHONPATH\}?["']?/|\bcd ["']?\$\{?PYTHONPATH\b""")


def shell_code_of(words: Sequence[str]) -> str:
    return _COMMENT.sub("", "\n".join(_scripts(words)))


def may_lose_an_exit_code(shell_code: str) -> bool:
    return bool(_PIPE.search(shell_code)) and "pipefail" not in shell_code


def _scripts(words: Sequence[str]) -> Iterator[str]:
    """The command if it starts a shell, the scripts that it names, and those that they name."""
    command = " ".join([shutil.which(words[0]) or words[0], *words[1:]])
    programs = [os.path.basename(word) for word in words]
    if any(map(_SHELL.fullmatch, programs)):
        yield command
    if "make" in programs:
        command += " Makefile"
    waiting = [(command, ".")]
    seen: set[str] = set()
    while waiting and len(seen) < _MOST_SCRIPTS:
        text, folder = waiting.pop()
        for word in dict.fromkeys(_WORD.findall(text)):
            # "$(dirname "$0")/env.sh" leaves a word that starts with a slash.
            for path in (os.path.expanduser(word), os.path.join(folder, word.lstrip("/"))):
                if os.path.isfile(path) and os.path.realpath(path) not in seen and (script := _script_at(path)):
                    seen.add(os.path.realpath(path))
                    waiting.append((script, os.path.dirname(path)))
                    yield script


def _script_at(path: str) -> str | None:
    with suppress(OSError), open(path, errors="replace") as file:
        start = file.read(100)
        if _SHELL_SCRIPT.search(path) or _SHELL_LINE.match(start):
            return start + file.read(_LONGEST_SCRIPT)
    return None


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
