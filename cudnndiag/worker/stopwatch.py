"""Times executions with the GPU's own clock."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from cudnndiag.worker.launches import Device
from cudnndiag.worker.plan import Offer
from cudnndiag.worker.verify.arguments import Scan
from cudnndiag.worker.verify.bench import Bench
from cudnndiag.worker.verify.buffers import GUARD, Buffer

_OCCUPYING_SCANS = 8
_MOST_WARM_UPS = 5
_WARM_UP_MS = 3.0
_FEWEST_SAMPLES = 2
_SAMPLING_MS = 100.0  # a long execution varies little, so a few samples do
_HOPELESS = 1.5  # times the best of a survey so far
_TOO_LONG_TO_REPEAT_MS = 1000.0


def time_once(gpu: Device, bench: Bench, workspace: Buffer, execute: Callable[[], None]) -> float:
    """The device first gets a fraction of a millisecond of other work, so that the host's time is left out."""
    if bench.kernels and not bench.kernels.missing:
        # Whatever the scan has to report goes into the guard zone itself.
        scan = Scan(workspace.base, workspace.base, 0, GUARD, workspace.poison, 0)
        for _ in range(_OCCUPYING_SCANS):
            bench.kernels.launch("scan_poison", 1, scan)
    return gpu.timed(execute)


class Stopwatch:
    """For one request. A survey only looks for what is worth timing well, so it drops slow engines early."""

    def __init__(self, samples: int, survey_seconds: float | None) -> None:
        self._samples, self._seconds, self._best = samples, survey_seconds or 0.0, math.inf
        self.surveys = survey_seconds is not None

    def survey(self, offers: Iterable[Offer]) -> Iterator[tuple[int, Offer]]:
        """Each with its rank. Every engine comes once before any comes with other knobs, in case the time runs out.

        Engines that must be compiled come last, since each takes about a second.
        """
        seen: Counter[int] = Counter()
        ordered = []
        for rank, offer in enumerate({(offer.id, offer.knobs): offer for offer in offers}.values()):
            ordered.append(("RUNTIME_COMPILATION" in offer.notes, seen[offer.id], rank, offer))
            seen[offer.id] += 1
        deadline = time.monotonic() + self._seconds
        for _, _, rank, offer in sorted(ordered):
            if time.monotonic() > deadline:
                return
            yield rank, offer

    def sample(self, once: Callable[[], float]) -> list[float]:
        first = once()  # it loads the kernels
        if self.surveys and first > _TOO_LONG_TO_REPEAT_MS and self._best < math.inf:
            return [first]
        if not self.surveys:
            warmed = first
            for _ in range(_MOST_WARM_UPS):
                if warmed < _WARM_UP_MS:
                    warmed += once()
        times = [once()]
        while len(times) < self._samples and self._is_worth_more(times):
            times.append(once())
        self._best = min(self._best, *times)
        return times

    def _is_worth_more(self, times: list[float]) -> bool:
        if self.surveys:
            return min(times) < _HOPELESS * self._best and sum(times) < _SAMPLING_MS
        return len(times) < _FEWEST_SAMPLES or sum(times) < _SAMPLING_MS
