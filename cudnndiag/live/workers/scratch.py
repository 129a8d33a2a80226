"""Temporary folders. Each holds a lock while it is in use, so that a later run can clear away those of killed runs."""

import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cudnndiag.core.errors import InputError

_PREFIX = "cudnndiag-"
_LOCK = ".cudnndiag-lock"
_ABANDONED_SECONDS = 30 * 24 * 3600
_PROBE = bytes(1 << 15)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with ExitStack() as cleanup:
        try:
            _clear_abandoned(Path(tempfile.gettempdir()))
            name = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True))
        except OSError as error:
            raise unusable(error) from None
        folder = Path(name).absolute()
        with suppress(OSError):  # without a lock it still serves, and is never taken for abandoned
            _lock(folder, cleanup)
        yield folder


def unusable(error: OSError) -> InputError:
    return InputError(f"the temporary folder cannot be used ({error.strerror}). Set TMPDIR to one with free space.")


def write_error(folder: Path) -> OSError | None:
    """What a write there would meet now. Only trying shows a quota, or a disk with no room for another file."""
    probe = folder / ".probe"
    try:
        probe.write_bytes(_PROBE)
    except OSError as error:
        return error
    finally:
        with suppress(OSError):
            probe.unlink()
    return None


def _kernel() -> bytes:
    """Containers share it, and with it their locks. Machines that share a disk may not see each other's."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return os.uname().nodename.encode()


def _lock(folder: Path, cleanup: ExitStack) -> None:
    """It is closed before the folder is removed, since NFS keeps a folder that holds an open file."""
    if sys.platform == "win32":
        return
    import fcntl

    # It gets its name only once it is held, or another run could find it free.
    unnamed = folder / f"{_LOCK}.new"
    lock = cleanup.enter_context(unnamed.open("wb", buffering=0))
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    lock.write(_kernel())
    unnamed.rename(folder / _LOCK)


@functools.cache  # once, before this process has folders of its own there
def _clear_abandoned(parent: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or is none of ours
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            with (folder / _LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                age = time.time() - os.fstat(lock.fileno()).st_mtime
                abandoned = lock.read(100) == _kernel() or age > _ABANDONED_SECONDS
            if abandoned:
                shutil.rmtree(folder, ignore_errors=True)
