"""Reads the shell scripts that a command runs, for what they do to the program's variables and to its exit code."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress

_MOST_SCRIPTS, _LONGEST_SCRIPT = 50, 1 << 18
_WORD = re.compile(r"[\w./~+-]{1,300}")
_SHELL = re.compile(r"(?:ba|z|da|k)?sh")
_SHELL_SCRIPT = re.compile(r"(?:^|/)[mM]akefile$|\.(?:(?:ba|z)?sh|sbatch|slurm|env|mk)$")
_SHELL_LINE = re.compile(rf"#![^\n]{{0,80}}\b{_SHELL.pattern}\b")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_PIPE = re.compile(r"(?<!\|)\|(?!\|)")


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
