"""Which cuDNN to use, and on what."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnndiag.core.errors import InputError
from cudnndiag.core.words import shell_path

DEFAULT_TIMEOUT = 120.0


@dataclass(frozen=True)
class Settings:
    """The fields are the flags of the same names."""

    cudnn: str | None = None
    python: str | None = None
    device: int = 0
    target: str | None = None
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if not 0 < self.timeout < 1e6 or self.device < 0:
            raise InputError(
                f"the timeout must be above 0 and the device at least 0, not {self.timeout} and {self.device}."
            )

    def words(self) -> list[str]:
        """The flags that a printed command needs to meet the same cuDNN and GPU."""
        paths = {"cudnn": self.cudnn, "python": self.python, "target": self.target}
        words = [f"--{name} {shell_path(path)}" for name, path in paths.items() if path]
        return words + [f"--device {self.device}"] * bool(self.device)


def as_list(settings: Settings | Sequence[Settings] | None) -> list[Settings]:
    return [settings] if isinstance(settings, Settings) else list(settings or [Settings()])


def words_of(several: Sequence[Settings]) -> list[str]:
    """For the command of a whole report, whose verdict the timeout can decide."""
    timeouts = [f"--timeout {each.timeout:g}" for each in several if each.timeout != DEFAULT_TIMEOUT]
    return list(dict.fromkeys(word for settings in several for word in settings.words())) + timeouts[:1]
