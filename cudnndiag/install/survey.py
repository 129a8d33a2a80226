"""One copy of cuDNN as the file system shows it: its version, its wheels, and where each part would come from."""

from functools import cached_property
from pathlib import Path

from cudnndiag.install import parts, wheels
from cudnndiag.install.locate import Copy, Interpreter


class Survey:
    def __init__(self, copy: Copy, python: Interpreter) -> None:
        self.copy, self.python = copy, python
        self.major = parts.major_of(copy)

    @cached_property
    def site(self) -> Path | None:
        """The site-packages folder, for a copy that is laid out as a wheel."""
        return wheels.site_of(self.copy.library)

    @cached_property
    def wheels(self) -> list[wheels.Wheel]:
        return wheels.cudnn_wheels(self.site) if self.site else []

    @cached_property
    def version(self) -> str | None:
        recorded = ".".join(self.wheels[0].version.split(".")[:3]) if len(self.wheels) == 1 else None
        return parts.version_of(self.copy.library) or recorded

    def file_name(self, part: str) -> str:
        return parts.file_name(part, self.major)

    def is_own(self, file: Path) -> bool:
        return file.parent.resolve() == self.copy.folder.resolve()

    @cached_property
    def parts(self) -> dict[str, Path | None]:
        """The file that each part would be loaded from. None: there is none."""
        return parts.loaded_parts(self.copy, self.python)
