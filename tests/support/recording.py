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

from cudnndiag.driver.worker import Worker
from tests.support import DATA, ROOT

RECORDING = DATA / "gpu-runs.json.xz"
CODE = "the worker's code"


def key(settings, question):
    """What a question means. Switches that are off are left out, and a problem's message has no defaults."""
    if isinstance(question, dict):
        question = {name: value for name, value in question.items() if value and name != "request"}
    return json.dumps(["named cuDNN" if settings["preload"] else "default cuDNN", question], sort_keys=True)


def digest_of_worker():
    """Of all that runs only in the child. The layout and comments of Python files do not count."""
    package, digest = ROOT / "cudnndiag", hashlib.sha256()
    for file in sorted([*package.glob("worker/*.*"), *package.glob("ops/*/device/*.*")]):
        if file.suffix == ".py":
            nodes = ast.walk(ast.parse(file.read_text()))
            words = (
                getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", 0) for node in nodes
            )
            digest.update(repr([word for word in words if isinstance(word, str | int | float) and word]).encode())
        else:
            digest.update(file.read_bytes())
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
