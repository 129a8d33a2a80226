"""Several workers on one GPU, which share a long list of small problems."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

from cudnndiag.live.session import Session

_MOST_JOBS = 8
_MEMORY_PER_JOB = 3 << 30
_TICK_SECONDS = 0.1


def usual_jobs(session: Session) -> int:
    """For small convolutions only: large ones would take each other's memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(_MOST_JOBS, cores, (session.environment.memory_free or 0) // _MEMORY_PER_JOB))


class Pool:
    def __init__(self, sessions: list[Session]) -> None:
        self._sessions = sessions

    def work(self, job: Callable[[Session], None], tick: Callable[[], None]) -> None:
        """Runs `job` once for each worker that starts. An error or Ctrl-C stops them all, and is raised again."""

        def if_usable(session: Session) -> None:
            if not session.failure:
                job(session)

        with ThreadPoolExecutor(len(self._sessions)) as pool:
            try:
                waiting = {pool.submit(if_usable, session) for session in self._sessions}
                while waiting:
                    done, waiting = wait(waiting, _TICK_SECONDS)
                    for future in done:
                        future.result()
                    tick()
            except BaseException:
                for session in self._sessions:
                    session.worker.stop()
                raise


@contextmanager
def pool_of(first: Session, jobs: int) -> Iterator[Pool]:
    with ExitStack() as cleanup:
        further = [cleanup.enter_context(Session(first.settings)) for _ in range(jobs - 1)]
        try:
            yield Pool([first, *further])
        finally:
            # All at once, since the driver takes its time over each.
            with ThreadPoolExecutor(jobs) as pool:
                pool.map(lambda session: session.worker.stop(), further)
