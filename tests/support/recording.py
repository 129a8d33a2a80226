"""Records what the worker answers on a GPU, and plays it back where there is none.

To record, on a GPU with cuDNN 9.19.0 and 9.14.0:
    CUDNNDIAG_RECORD=/tmp/runs pytest tests/test_gpu_runs.py && python -m tests.support.recording /tmp/runs
"""

import functools
import json
import lzma
import sys
import uuid
from pathlib import Path

from cudnndiag.probe.worker import Worker
from tests.support import DATA

RECORDING = DATA / "gpu-runs.json.xz"


def key(settings, question):
    return json.dumps(["named cuDNN" if settings["preload"] else "default cuDNN", question], sort_keys=True)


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
    answers = {}
    for part in Path(sys.argv[1]).glob("*.json"):
        answers |= json.loads(part.read_text())
    RECORDING.write_bytes(lzma.compress(json.dumps(answers, sort_keys=True).encode()))
