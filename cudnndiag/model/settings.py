"""Which cuDNN to use, and on what."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnndiag.model.command import shell_path

DEFAULT_TIMEOUT = 120.0


@dataclass(frozen=True)
class Settings:
    """The fields are the flags of the same names."""

    cudnn: str | None = None
    python: str | None = None
    device: int = 0
    target: str | None = None
    timeout: float = DEFAULT_TIMEOUT

    def words(self) -> list[str]:
        """The flags that a printed command needs to meet the same cuDNN and GPU."""
        paths = {"cudnn": self.cudnn, "python": self.python, "target": self.target}
        words = [f"--{name} {shell_path(path)}" for name, path in paths.items() if path]
        return words + [f"--device {self.device}"] * bool(self.device)


def as_list(settings: Settings | Sequence[Settings] | None) -> list[Settings]:
    return [settings] if isinstance(settings, Settings) else list(settings or [Settings()])


def words_of(several: Sequence[Settings]) -> list[str]:
    return list(dict.fromkeys(word for settings in several for word in settings.words()))
