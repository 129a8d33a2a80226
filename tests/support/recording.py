"""Records what the worker answers on a GPU, and plays it back where there is none.

To record, on a GPU with cuDNN 9.19.0 and 9.14.0:
    CUDNNDIAG_RECORD=/tmp/runs pytest -m gpu -k live && python -m tests.support.recording /tmp/runs
"""

import ast
import functools
import hashlib
import json
import lzma
import sys
import uuid
from pathlib import Path

from cudnndiag.live.workers.connection import Worker
from tests.support import DATA, ROOT

RECORDING = DATA / "gpu-runs.json.xz"
CODE = "the worker's code"
PACKAGE = ROOT / "cudnndiag"
SHARED_WITH_THE_CHILD = ("cudnndiag.core.dtypes", "cudnndiag.core.tensor", "cudnndiag.core.cudnn.engine_names")


def key(settings, question):
    """What a question means. Switches that are off are left out, and a problem's message has no defaults."""
    if isinstance(question, dict):
        question = {name: value for name, value in question.items() if value and name != "request"}
    return json.dumps(["named cuDNN" if settings["preload"] else "default cuDNN", question], sort_keys=True)


def meaning_of(source):
    """A module's syntax, without comments, docstrings and annotations. Every Python gives the same."""

    def words(node):
        if isinstance(node, list):
            return [words(each) for each in node if not is_docstring(each)]
        if not isinstance(node, ast.AST):
            return ascii(node)
        fields = ((name, value) for name, value in ast.iter_fields(node) if name not in ("annotation", "returns"))
        return [type(node).__name__, *((name, words(value)) for name, value in fields if value not in (None, [], ""))]

    def is_docstring(node):
        is_text = isinstance(node, ast.Constant) and node.value == ""  # some versions put these into f-strings
        return is_text or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))

    return repr(words(ast.parse(source)))


def files_of_worker():
    """The child's own files, and the modules that those import to compute with."""
    files = {*PACKAGE.glob("worker/*.*"), *PACKAGE.glob("worker/verify/*.*"), *PACKAGE.glob("ops/*/device/*.*")}
    waiting = [file for file in files if file.suffix == ".py"]
    while waiting:
        for node in ast.walk(ast.parse(waiting.pop().read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(
                ("cudnndiag.ops", "cudnndiag.graph", *SHARED_WITH_THE_CHILD)
            ):
                modules = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
                new = {file for name in modules if (file := ROOT / f"{name.replace('.', '/')}.py").exists()} - files
                files |= new
                waiting += new
    return sorted(files)


def digest_of_worker():
    digest = hashlib.sha256()
    for file in files_of_worker():
        digest.update(meaning_of(file.read_text()).encode() if file.suffix == ".py" else file.read_bytes())
    return digest.hexdigest()


def without_folders(answer):
    for holder in (answer, answer.get("facts", {})):
        if "libraries" in holder:
            holder["libraries"] = [f"/lib/{Path(file).name}" for file in holder["libraries"]]
    return answer


def recorder(folder):
    class RecordingWorker(Worker):
        def _keep(self, question, answer):
            kept = json.loads(json.dumps(answer))
            kept = without_folders(kept) if isinstance(kept, dict) else kept
            Path(folder, f"{uuid.uuid4()}.json").write_text(json.dumps({key(self._settings, question): kept}))
            return answer

        @functools.cache  # noqa: B019
        def _keep_start(self):
            self._keep("ready", super().ready())

        def ready(self):
            self._keep_start()
            return super().ready()

        def ask(self, request):
            return self._keep(request, super().ask(request))

        def attempts(self, request):
            return self._keep(request, super().attempts(request))

    Path(folder).mkdir(parents=True, exist_ok=True)
    return RecordingWorker


@functools.cache
def recorded():
    return json.loads(lzma.decompress(RECORDING.read_bytes()))


class ReplayingWorker:
    def __init__(self, settings, timeout):
        self._settings = settings

    def _answer(self, question):
        asked = key(self._settings, question)
        assert asked in recorded(), f"not recorded, see {__name__}: {asked}"
        return json.loads(json.dumps(recorded()[asked]))

    ask = attempts = _answer

    def ready(self):
        return self._answer("ready")

    def close(self):
        pass

    stop = close


if __name__ == "__main__":
    answers = {CODE: digest_of_worker()}
    for part in Path(sys.argv[1]).glob("*.json"):
        answers |= json.loads(part.read_text())
    RECORDING.write_bytes(lzma.compress(json.dumps(answers, sort_keys=True).encode()))
