"""Virtual environments made of links to the real wheels' files, for tests to break."""

import shutil
import sys
import venv
from pathlib import Path

import pytest

from tests.support.c_programs import cudnn_folder

SITE = cudnn_folder().parents[2]


def other_cudnn(version):
    """The library folder of a further wheel, which .ci/run puts in the virtual environment."""
    folder = Path(sys.prefix, "other-cudnn", version, "nvidia/cudnn/lib")
    if not folder.is_dir():
        pytest.skip(f"needs cuDNN {version} as .ci/run installs it")
    return folder


class Installation:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")
        self.cudnn = self.site / "nvidia/cudnn/lib"
        for file in (SITE / "nvidia").glob("*/lib/*.so*"):
            link = self.site / file.relative_to(SITE)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        for record in SITE.glob("nvidia_cudnn*.dist-info"):
            self.record = shutil.copytree(record, self.site / record.name, copy_function=shutil.copy)

    def part(self, name):
        return self.cudnn / f"libcudnn_{name}.so.9"

    def rewrite(self, name, change):
        """Writes a file of its own in place of the link, so that the real wheel stays whole."""
        content = change(self.part(name).read_bytes())
        self.part(name).unlink()
        self.part(name).write_bytes(content)

    def add_package(self, name, version, requirement=""):
        folder = self.site / f"{name}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\nRequires-Dist: {requirement}\n")
        (self.site / f"{name}.py").write_text("raise SystemExit('a framework was imported')")
