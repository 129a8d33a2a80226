"""Takes the names of people and machines out of a text. In a command it does so only where the command still works."""

import getpass
import os
import re
import socket
from functools import cache

_NAME = r"""[^/\\\s'"<>:;,$~]{1,100}(?:'[A-Z]\w{1,40})?"""
# A name with spaces is known by the separator or the quote that ends it.
_FULL_NAME = rf"""{_NAME}(?:(?: {_NAME}){{1,3}}(?=[/\\'"])|(?: [A-Z][a-z]{{1,30}}){{0,2}})"""
_FOLDER_OF_A_USER = re.compile(
    rf"((?:[/\\]{{1,4}}Users[/\\]{{1,4}}|\\users\\{{1,4}}))(?!Public\b|Shared\b){_FULL_NAME}"
    rf"|((?:/(?:homes?\d{{0,3}}|users?\d{{0,3}}|u|people|scratch\d{{0,3}}|nobackup|media))+/"
    rf"|\btorchinductor_|\bpytest-of-)(?:[a-z]{{1,2}}/)?{_NAME}"  # some sites sort homes by their first letters
)
_HOST = r"[A-Za-z][\w.-]{0,80}"
_BEFORE_A_HOST = (
    r"(?i:\bhost(?:name)?(?:=| {0,12}: {1,3}))",
    r"\bsrun: error: (?=\S{1,90}: tasks? )",
    r"\bslurmstepd-",
    r"\b(?:JOB|STEP) [\w.+]{1,40} ON ",
    r"\b(?:on node|Node failure on|Local host:) {1,20}(?=\S{0,80}[\d-])",
    r"\b[A-Z][a-z]{2} {1,2}\d\d? \d\d:\d\d:\d\d (?=\S{1,80} \S{1,60}: )",  # syslog
    r" (?=\S{1,80} kernel: (?:NVRM|\[))",
    r"\[(?=[\w.-]{1,80}(?::\d{4,9}(?::\d{1,9}){0,2}\] |\]:\d{4,5}\b))",  # Open MPI, UCX and PyTorch's own sockets
)
_AFTER_A_HOST = r"(?=:\d{1,9}:\d{1,9} \[\d{1,3}\] )|(?<![\w.-])[a-z][a-z-]{0,40}\d[\w.-]{0,40}(?=: \w{1,40}Error: )"
_MACHINES = (
    (re.compile(r"\b[a-z_][\w.-]{0,40}@[a-zA-Z][\w.-]{0,80}(?![\w.=-])"), "<user>@<host>"),
    (re.compile(rf"({'|'.join(_BEFORE_A_HOST)})\w[\w.-]{{0,80}}(?:\[[\d,-]{{1,80}}\])?"), r"\1<host>"),
    (re.compile(rf"(?<![\w.-]){_HOST}{_AFTER_A_HOST}"), "<host>"),
    (re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*"), r"\1-<serial>"),
)
# Accounts that name nobody, and whose names are words of other paths.
_COMMON_ACCOUNTS = {
    "root", "user", "admin", "ubuntu", "nvidia", "cuda", "cudnn", "conda", "python", "torch", "pytorch", "app", "test",
    "runner", "worker", "train", "model", "data", "build", "docker", "local", "work", "dev",
}  # fmt: skip
_SHORTEST_DISTINCTIVE_USER, _SHORTEST_DISTINCTIVE_HOST = 6, 5
_LONGEST_SYLLABLE = 3
_WORD = re.compile(r"\S+")
_QUOTED_OR_NOT = re.compile(r"""'[^']*'|"[^"]*"|[^'"]+|.""")


@cache
def _home() -> re.Pattern[str] | None:
    home = os.path.expanduser("~").rstrip("/\\")
    return re.compile(rf"(?<![\w.~/-]){re.escape(home)}(?![\w.-])") if len(home) > 1 else None


@cache
def _user() -> str | None:
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # a container's user may have no name
        return None
    return user if user and user.lower() not in _COMMON_ACCOUNTS else None


@cache
def _host() -> re.Pattern[str] | None:
    host = socket.gethostname()
    # A name that could be an ordinary word goes only where it stands as a name.
    is_ordinary = host.isalpha() or len(host) < _SHORTEST_DISTINCTIVE_HOST
    return re.compile(rf"(?<=@){re.escape(host)}\b" if is_ordinary else rf"\b{re.escape(host)}\b") if host else None


def _without_own_user(text: str, replacement: str) -> str:
    """A short name may be an ordinary word, so it goes only where it is a whole part of a path or a label."""
    user = _user()
    if user is None or user not in text:
        return text
    whole = re.compile(rf"(?<![A-Za-z]){re.escape(user)}(?![a-z])")

    def hidden(word: re.Match[str]) -> str:
        is_path, is_distinctive = "/" in word[0] or "\\" in word[0], len(user) >= _SHORTEST_DISTINCTIVE_USER
        is_a_label = bool(re.search(r"[_=]|^\w+-\w+$", word[0])) and len(user) > _LONGEST_SYLLABLE
        if is_path and is_distinctive:
            return word[0].replace(user, replacement)
        return whole.sub(lambda _: replacement, word[0]) if is_path or is_distinctive or is_a_label else word[0]

    return _WORD.sub(hidden, text)


def _without_machines(text: str) -> str:
    for pattern, replacement in _MACHINES:
        text = pattern.sub(replacement, text)
    return host.sub("<host>", text) if (host := _host()) else text


def _as_any_user(folder: re.Match[str]) -> str:
    return f"{folder[1] or folder[2]}<user>"


def without_names(text: str) -> str:
    text = home.sub("~", text) if (home := _home()) else text
    return _without_own_user(_FOLDER_OF_A_USER.sub(_as_any_user, _without_machines(text)), "<user>")


def command_without_names(command: str) -> str:
    """Our own user and home become variables. Another's folder stays if it is here, since nothing else leads to it."""
    user = "${USER}" if os.environ.get("USER") == _user() else "$(whoami)"

    def unless_here(folder: re.Match[str]) -> str:
        start = re.split(r"""[\s'"=:]""", folder.string[: folder.start()])[-1]
        return folder[0] if os.path.exists(os.path.expanduser(start + folder[0])) else _as_any_user(folder)

    def hidden(piece: re.Match[str]) -> str:
        text = piece[0]
        # How a variable is put into this piece, so that the shell expands it and splits nothing.
        form = {"'": "'\"{}\"'", '"': "{}"}.get(text[0], '"{}"')
        if home := _home():
            starts_a_word = re.compile(rf"(?<!\S){home.pattern}")
            text = starts_a_word.sub("~", text) if text[0] not in "'\"" else text
            text = home.sub(lambda _: form.format("${HOME}"), text)
        shown = _FOLDER_OF_A_USER.sub(unless_here, _without_own_user(_without_machines(text), form.format(user)))
        # A shell would take a bare placeholder for a redirection, and write over the file that follows it.
        return shown if text[0] in "'\"" else re.sub(r"<(?:user|host|secret)>", r"'\g<0>'", shown)

    return _QUOTED_OR_NOT.sub(hidden, command)
