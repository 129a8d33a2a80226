"""Shell commands for pip, conda and the system's package manager that change only what they are meant to."""

import json
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cudnndiag.core.words import shell_path
from cudnndiag.install.locate import Interpreter
from cudnndiag.install.wheels import Wheel

_CONDA_PROGRAMS = ("conda", "mamba", "micromamba")
_QUERY_SECONDS = 10


def pip_install(python: Interpreter, site: Path | None, wanted: Sequence[str], replaced: Sequence[Wheel] = ()) -> str:
    """Puts wheels in `site`, by default the interpreter's own. Nothing is removed until they have been fetched.

    Dependencies are left alone, since pip would move them off the versions that a framework pins.
    """
    requirements = shlex.join(wanted)
    owner = _owner_of(site, python) if site else python.executable
    pip = f"{shell_path(owner or python.executable)} -m pip"
    if site and owner is None:
        return _into_plain_folder(pip, site, requirements, replaced)
    user = " --user" if site and is_among(site, [python.user_site]) else ""
    install = f"{pip} install --force-reinstall --no-deps{user}"
    if not replaced:
        return f"{install} {requirements}"
    return _staged(
        f'{pip} download --no-deps --dest "$fetched" {requirements}',
        f"{pip} uninstall -y {' '.join(dict.fromkeys(wheel.name for wheel in replaced))}",
        f'{install} --no-index --find-links "$fetched" {requirements}',
    )


def _into_plain_folder(pip: str, site: Path, requirements: str, replaced: Sequence[Wheel]) -> str:
    """Given this folder as its --target, pip would replace all of nvidia/, with every other wheel's files."""
    steps = [f'{pip} install --no-deps --target "$fetched" {requirements}']
    if replaced:
        records = " ".join(shell_path(wheel.record.parent) for wheel in replaced)
        steps.append(f"rm -rf {records} {shell_path(site / 'nvidia/cudnn/lib')}/libcudnn*")
    # A file may be a link into a cache or another environment, which must not be written through.
    return _staged(*steps, f'cp -R --remove-destination "$fetched"/* {shell_path(site)}')


def _staged(*steps: str) -> str:
    return " && ".join(["fetched=$(mktemp -d)", *steps, 'rm -r "$fetched"'])


def is_among(folder: Path, others: Sequence[Path | None]) -> bool:
    return any(other and other.resolve() == folder.resolve() for other in others)


def _owner_of(site: Path, python: Interpreter) -> str | None:
    """The interpreter whose pip manages a folder."""
    if is_among(site, [*python.site_folders, python.user_site]):
        return python.executable
    prefix = site.parent.parent.parent
    is_environment = (prefix / "pyvenv.cfg").is_file() or (prefix / "conda-meta").is_dir()
    if site.name == "site-packages" and is_environment and (prefix / "bin/python").exists():
        return str(prefix / "bin/python")
    return None


def conda_reinstall(prefix: Path, file_name: str) -> str | None:
    """Of the very build that owns a library. The package named cudnn may be a metapackage that owns nothing."""
    for record in sorted((prefix / "conda-meta").glob("*.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            package = json.loads(record.read_bytes())
            if any(file.endswith(f"/{file_name}") for file in package["files"]):
                channel = package.get("channel", "").removesuffix(f"/{package.get('subdir')}")
                build = f"{package['name']}={package['version']}={package['build']}"
                return _conda_afresh(prefix, shlex.join(["-c", channel, build] if channel else [build]))
    return None


def _conda_afresh(prefix: Path, package: str) -> str:
    """With a cache of its own, since the usual one shares an environment's damage through hard links.

    The download is a step of its own: micromamba's --force-reinstall removes a package that is not in the cache.
    """
    conda = f'CONDA_PKGS_DIRS="$fetched" {next(filter(shutil.which, _CONDA_PROGRAMS), "conda")}'
    return _staged(
        f'{conda} create -y --download-only --no-deps -p "$fetched/env" {package}',
        f"{conda} install -y --force-reinstall --no-deps --copy -p {shell_path(prefix)} {package}",
    )


def system_reinstall(file: Path) -> str | None:
    """Of the package that owns a file, in the installed version, where apt would take the newest."""
    if owner := _answer("dpkg-query", "--search", str(file)).partition(": ")[0]:
        version = _answer("dpkg-query", "--show", "--showformat=${Version}", owner)
        return f"sudo apt-get install --reinstall {shlex.quote(f'{owner}={version}')}" if version else None
    owner = _answer("rpm", "--query", "--file", str(file))
    return f"sudo dnf reinstall {shlex.quote(owner)}" if owner else None


def _answer(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True)
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
    return done.stdout.partition("\n")[0]
