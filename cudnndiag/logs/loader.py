"""What the dynamic loader and cuDNN's dispatcher print when a library does not load."""

import re

from cudnndiag.logs.observed import Statement

_LIBRARY = r"[\w.+-]{1,100}\.(?:so(?:\.\d+)*|dll)"
_NOT_FOUND = re.compile(
    rf"Could not load library ({_LIBRARY})\. Error: (?:\S{{0,500}}/)?({_LIBRARY}): cannot open shared"
    rf"|(?:Unable to load any of \{{|Could not locate )({_LIBRARY})"
    rf"|(?<![\w.])(libcudnn[\w.]*\.so[.\d]*): cannot open shared"
)
_UNDEFINED = re.compile(rf"(libcudnn\w*\.so[.\d]*): undefined symbol(?:: \S+, version ({_LIBRARY}))?")
_NOT_LOADED = re.compile(rf"Could not load library ({_LIBRARY})\. Error( code \d+|: [^\n]{{0,200}})")
_NO_SYMBOL = re.compile(r"(?:Cannot|Could not) load symbol (\w{1,80})(?: from (" + _LIBRARY + "))?")


_BY_FRAMEWORK = re.compile(
    r"(?:Error loading \"[^\"]{0,400}?|Could not load dynamic library '|dynamic library \()"
    r"((?:lib)?cudnn[\w.]{0,60}\.(?:dll|so[.\d]*))"
    r"|Cannot load (cudnn) shared library"
)
_TOO_OLD = re.compile(r"undefined symbol: (cudnn\w{1,80})|(libcudnn[\w.]{1,40}): version [`']?[\w.]{1,40}'? not found")


def loader_statement(text: str) -> Statement | None:
    """What the loader's or the dispatcher's own words say, in anything that a process printed."""
    if match := _UNDEFINED.search(text):
        return _stated("undefined-symbol", library=match[1], other=match[2] or "the part that it calls")
    if match := _NOT_FOUND.search(text):
        wanted, missing = match[1], match[2] or match[3] or match[4]
        if wanted and wanted != missing:
            return _stated("needs-missing-library", library=wanted, missing=missing)
        name = re.sub(r"(\.so\.\d+)[.\d]*", r"\1", missing)
        doubt = {"file": "the file"} if match[3] else {}
        return _stated("part-not-found" if "cudnn" in name else "dependency-not-found", library=name, **doubt)
    if (match := _NOT_LOADED.search(text)) and "cud" in match[1]:
        code = {"code": "126"} if "126" in match[2] else {}
        return _stated("library-not-loaded", library=match[1], error=match[2], **code)
    if (match := _NO_SYMBOL.search(text)) and match[1].startswith(("cudnn", "cublas")):
        return _stated("cublas-symbol" if match[1].startswith("cublas") else "cudnn-symbol", symbol=match[1])
    if match := _BY_FRAMEWORK.search(text):
        return _stated("framework-could-not-load", library=match[1] or "cuDNN")
    if match := _TOO_OLD.search(text):
        return _stated("lacks-function", symbol=match[1]) if match[1] else _stated("other-soname", library=match[2])
    return None


def _stated(name: str, /, **values: str) -> Statement:
    return Statement(name, tuple(values.items()))
