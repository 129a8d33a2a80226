"""What the dynamic loader and cuDNN's dispatcher print when a library does not load."""

import re

from cudnndiag.model.finding import Finding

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


def loader_failure(text: str) -> Finding | None:
    """What the loader's or the dispatcher's own words say, in anything that a process printed."""
    if match := _UNDEFINED.search(text):
        other = f" and {match[2]}" if match[2] else " and the part that it calls"
        return Finding("mixed-installation", f"{match[1]}{other} come from different cuDNN installations")
    if match := _NOT_FOUND.search(text):
        wanted, missing = match[1], match[2] or match[3] or match[4]
        if wanted and wanted != missing:
            return Finding("missing-dependency", f"{wanted} cannot load, because {missing} is missing")
        name = re.sub(r"(\.so\.\d+)[.\d]*", r"\1", missing)
        details = ["The loader says the same where the file is there and one that it needs is not."] if match[3] else []
        return Finding("missing-library" if "cudnn" in name else "missing-dependency", f"{name} was not found", details)
    if (match := _NOT_LOADED.search(text)) and "cud" in match[1]:
        details = ["Code 126 means that this file, or one that it needs such as zlibwapi.dll, was not found."]
        return Finding("broken-library", f"{match[1]} did not load: error{match[2]}", details * ("126" in match[2]))
    if (match := _NO_SYMBOL.search(text)) and match[1].startswith(("cudnn", "cublas")):
        if match[1].startswith("cublas"):
            return Finding("missing-dependency", f"cuDNN could not load cuBLASLt, which it needs for {match[1]}")
        return Finding("missing-library", f"the part of cuDNN that holds {match[1]} did not load")
    if match := _BY_FRAMEWORK.search(text):
        details = ["Either it is missing, or a library that it needs is."]
        return Finding("missing-library", f"the framework could not load {match[1] or 'cuDNN'}", details)
    if match := _TOO_OLD.search(text):
        lacks = f"lacks {match[1]}" if match[1] else f"is another {match[2]} than the framework was linked with"
        return Finding("framework-mismatch", f"the cuDNN that was loaded {lacks}")
    return None
