"""What follows from a text's facts and the table of frameworks: which cuDNN is there, and which one is needed."""

import re
from dataclasses import replace
from functools import cached_property

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Fix
from cudnndiag.core.words import dotted
from cudnndiag.cures.dialects import dialect_of
from cudnndiag.install import hardware
from cudnndiag.install.frameworks import FRAMEWORKS, JAX, ONNX_RUNTIME, PYTORCH, TENSORFLOW, Framework, Release
from cudnndiag.install.hardware import System
from cudnndiag.install.wheels import CUDNN, cuda_of
from cudnndiag.logs.observed import Observed
from cudnndiag.rules.texts.answers.believed import believed

Version = tuple[int, ...]
_REPLACING_THE_WHEEL = ("upgrade_wheel", "latest_wheel", "exact_wheel")
# A version's local part, as in 2.7.1+cu128 and 0.4.25+cuda12.cudnn89.
_BUILT_FOR_CUDA = re.compile(r"\+cu(\d{1,2})(\d)\b|\+cuda(\d\d)()\b")
_BUILT_FOR_CUDNN = re.compile(r"cudnn(\d)(\d)")
_CUDA_THAT_JAX_DROPPED = 11  # the table of frameworks has no plugin for it
_JAX_WITH_CUDNN_8 = (0, 4), (0, 4, 28)  # these are older than the table of frameworks


class Situation:
    def __init__(self, observed: Observed) -> None:
        self.dialect = dialect_of(observed.setup)
        self.framework = self.dialect.framework
        self.setup = believed(observed.setup, observed.printed, self.framework)
        self._printed = observed.printed
        self._stated = observed.environment  # what cuDNN's log and the errors themselves say, which comes first

    def cure(self, name: str, /, **values: object) -> Fix | None:
        """The wheels for two CUDA versions overwrite each other, so a guess at that version is said to be one."""
        if name in ("upgrade_wheel", "latest_wheel") and values.get("major", 9) == 9 and self._has_an_old_gpu:
            if name == "latest_wheel" or version_tuple(str(values["version"])) >= hardware.FIRST_WITHOUT_OLD_GPUS:
                return self.dialect.cure("for_old_gpu") if name == "latest_wheel" else None
            values["next"] = dotted(hardware.FIRST_WITHOUT_OLD_GPUS)
        if name == "before_the_removal" and self._is_too_new_for(int(str(values["major"]))):
            return None
        if name == "own_install" and values.get("cuda") == _CUDA_THAT_JAX_DROPPED:
            values["cuda"] = hardware.USUAL_CUDA
        if name == "own_install" and self.is_own_build:  # PyPI's build would replace it
            return self.what_it_was_built_for
        # The extra "and-cuda" would put a current TensorFlow over an old tensorflow-gpu.
        is_old = "old_tensorflow" in self.setup.hints or () < self.own_version < (2,)
        if name == "own_install" and self.framework is TENSORFLOW and is_old:
            name = "old_install"
        fix = self.dialect.cure(name, **values)
        if fix and self.cuda is None and name in _REPLACING_THE_WHEEL and values.get("major", 9) == 9:
            return replace(
                fix, summary=f"{fix.summary}; write cu13 for cu12 if `pip list` shows that, and never install both"
            )
        known_cuda = self._shown_cuda if self.framework is PYTORCH else self._cuda_of_the_program
        if fix and known_cuda is None and name in _REPLACING_THE_WHEEL:
            return replace(fix, summary=f"{fix.summary}; write the -cuNN that `pip list` shows, and never install two")
        return fix

    def cures(self, *names: str, **values: object) -> list[Fix]:
        return list(filter(None, (self.cure(name, **values) for name in names)))

    @property
    def what_it_was_built_for(self) -> Fix:
        return Fix(f"install the cuDNN and CUDA that {self.title} was built for, and a driver for that CUDA")

    def _is_too_new_for(self, major: int) -> bool:
        """Whether the GPU needs a later CUDA than that cuDNN was ever built for."""
        return hardware.first_cuda(self.gpu[1] or 0)[:1] > (hardware.LAST_CUDA[major],)

    @property
    def _has_an_old_gpu(self) -> bool:
        return (self.gpu[1] or hardware.OLDEST_SM_SINCE) < hardware.OLDEST_SM_SINCE

    @property
    def is_windows(self) -> bool:
        return self.dialect.system is System.WINDOWS

    def version_of(self, framework: Framework) -> str | None:
        known = (*self.setup.listed, *self.setup.mentioned)
        names = [name for pattern in framework.distributions for name in known if re.fullmatch(pattern, name)]
        names.sort(key=lambda name: name not in self._printed.packages)
        return next(filter(None, map(self.setup.version_of, names)), None)

    @cached_property
    def own_version(self) -> Version:
        """Of the framework."""
        return version_tuple(((self.framework and self.version_of(self.framework)) or "").partition("+")[0])

    @cached_property
    def title(self) -> str:
        version = self.framework and self.version_of(self.framework)
        return " ".join(filter(None, (self.dialect.product, version)))

    @cached_property
    def wheels(self) -> dict[str, str]:
        names = (name for name in (*self.setup.listed, *self.setup.mentioned) if re.fullmatch(CUDNN, name))
        return {name: version for name in names if (version := self.setup.version_of(name))}

    @cached_property
    def _local_parts(self) -> str:
        """The versions of the framework's packages, which may name what it was built with."""
        names = self.framework.distributions if self.framework else ()
        known = (*self.setup.listed, *self.setup.mentioned)
        return " ".join(self.setup.version_of(name) or "" for name in known if name in names)

    @cached_property
    def built_for_cuda(self) -> Version:
        """Of the framework, as far as its own version tells."""
        if local := _BUILT_FOR_CUDA.search(self._local_parts):
            return tuple(int(part) for part in local.groups() if part)
        return version_tuple(self.setup.listed.get("torch-cuda", "")) if self.framework is PYTORCH else ()

    @property
    def is_own_build(self) -> bool:
        """Whether the framework may be built for another cuDNN and CUDA than the table of frameworks gives."""
        hints, is_of_pip = self.setup.hints, bool(self.wheels or _BUILT_FOR_CUDA.search(self._local_parts))
        is_of_the_system = "system_with_own_builds" in hints and not is_of_pip
        return self.framework is not None and ("own_build" in hints or "+nv" in self._local_parts or is_of_the_system)

    @cached_property
    def release(self) -> Release | None:
        version = self.framework and self.version_of(self.framework)
        if not (self.framework and version) or self.is_own_build:
            return None
        of_pypi = self.framework.release(version) if self.framework is ONNX_RUNTIME else None  # the table has no other
        return self.framework.release(version, *self.built_for_cuda[:1]) or of_pypi

    @cached_property
    def needed(self) -> Version:
        """The cuDNN that the framework was built with."""
        if local := _BUILT_FOR_CUDNN.search(self._local_parts):
            return int(local[1]), int(local[2])
        if self.is_own_build:
            return ()
        if self.framework is JAX and _JAX_WITH_CUDNN_8[0] <= self.own_version <= _JAX_WITH_CUDNN_8[1]:
            return (8,)
        return version_tuple(self.release.cudnn or "") if self.release else ()

    @cached_property
    def wheel(self) -> Version:
        """The cuDNN in site-packages: a wheel that is listed, or else the one that PyTorch brings on Linux."""
        if self.wheels:
            return version_tuple(next(iter(self.wheels.values())))
        version = self.version_of(PYTORCH)
        brings_one = (
            version and not self.is_windows and "cpu" not in version and self.dialect.system is not System.JETSON
        )
        release = PYTORCH.release(version) if version and brings_one else None
        return version_tuple(release.cudnn or "")[:1] if release else ()

    @cached_property
    def installed(self) -> Version:
        """PyTorch does not use the system's, whatever its reporter says of that."""
        of_the_system = version_tuple(self.setup.version_of("cudnn") or "")
        if self.framework is PYTORCH and not self.wheels:
            return ()
        return self.wheel if self.wheels else of_the_system or self.wheel

    @cached_property
    def loaded(self) -> Version:
        return version_tuple(self._stated.cudnn_version or "")

    @property
    def is_hearsay(self) -> bool:
        """Whether `installed` rests on people's word, who often have another cuDNN than they think."""
        is_printed = self.wheels or any("cudnn" in each for each in (self._printed.packages, self._printed.present))
        return not is_printed and bool(self.setup.version_of("cudnn"))

    @property
    def is_said_of_another_major(self) -> bool:
        """Whether people name a cuDNN that the framework does not ask the loader for."""
        differs = bool(self.needed and self.installed) and self.needed[0] != self.installed[0]
        return differs and self.is_hearsay and not self.loaded

    @property
    def words_for_installed(self) -> str:
        return "is said to be installed" if self.is_hearsay else "is installed"

    @cached_property
    def in_use(self) -> Version:
        own = self.needed if self.framework is PYTORCH else ()
        return self.loaded or self.installed or own

    @cached_property
    def cuda(self) -> int | None:
        """The major version that the program runs on, or else the toolkit's."""
        return self._cuda_of_the_program or next(iter(version_tuple(self.setup.version_of("cuda") or "")), None)

    @cached_property
    def _cuda_of_the_program(self) -> int | None:
        return self._shown_cuda or (self.release.cuda if self.release else None)

    @property
    def may_be_for_another_cuda(self) -> bool:
        """PyTorch has builds for several, and the table of frameworks gives only the usual one."""
        toolkit = version_tuple(self.setup.version_of("cuda") or "")
        return self._shown_cuda is None and toolkit[:1] not in ((), (self.cuda,))

    @cached_property
    def _shown_cuda(self) -> int | None:
        """The major version that the names or versions of the program's packages give."""
        of_wheels = [cuda_of(name) for name in self.wheels][: len(self.wheels) == 1]
        of_names = self.setup.named_cudas if len(self.setup.named_cudas) == 1 else ()
        return next(iter([*self.built_for_cuda, *of_wheels, *of_names]), None)

    @cached_property
    def driver_cuda(self) -> int | None:
        """The latest major version that the driver serves."""
        if self.setup.driver_cuda:
            return version_tuple(self.setup.driver_cuda)[0]
        release = version_tuple(self.setup.driver_release or "")
        served = (
            cuda for cuda, least in hardware.LEAST_DRIVER.items() if release[:1] >= version_tuple(least.linux)[:1]
        )
        return max(served, default=10) if release else None

    @cached_property
    def gpu(self) -> tuple[str | None, int | None]:
        """Its name and architecture. A text that names several kinds does not say which one failed."""
        architectures = set(self.setup.gpus.values())
        if len(architectures) != 1 or self._stated.sm not in (None, *architectures):
            return self._stated.gpu, self._stated.sm
        return self._stated.gpu or max(
            self.setup.gpus, key=lambda name: (name[:2] != "sm", len(name))
        ), architectures.pop()

    @property
    def memory_is_free(self) -> bool:
        return self.setup.memory is not None and self.setup.memory[0] > self.setup.memory[1] // 2

    def environment(self) -> Environment:
        stated, setup = self._stated, self.setup
        versions = {each.name: version for each in FRAMEWORKS if (version := self.version_of(each))}
        is_whole = self.installed[1:] or (
            self.installed and not self.wheel
        )  # and not only a guess at the major version
        free, total = setup.memory or (None, None)
        return replace(
            stated,
            cudnn_version=stated.cudnn_version or (dotted(self.installed) if is_whole else None),
            gpu=self.gpu[0],
            sm=self.gpu[1],
            cuda_version=stated.cuda_version or (None if self.wheels else setup.cudnn_cuda),
            driver_version=stated.driver_version or setup.driver_cuda,
            driver_release=stated.driver_release or setup.driver_release,
            memory_free=stated.memory_free or free,
            memory_total=stated.memory_total or total,
            operating_system=stated.operating_system
            or setup.operating_system
            or (self.dialect.system and self.dialect.system.value),
            frameworks=versions | stated.frameworks,
            caller=self.dialect.name,
        )
