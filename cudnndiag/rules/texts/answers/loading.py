"""Cures for a library that is not found, does not load, or is mixed with another copy."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from cudnndiag.core.cudnn.status import is_kind, version_tuple
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.words import dotted, listing
from cudnndiag.install.frameworks import JAX, ONNX_RUNTIME, PADDLE, PYTORCH, TENSORFLOW
from cudnndiag.install.hardware import USUAL_CUDA, System
from cudnndiag.install.wheels import companion_wheel, component_of
from cudnndiag.rules.texts.answers import versions
from cudnndiag.rules.texts.answers.situation import Situation
from cudnndiag.rules.texts.answers.versions import on_condition, or_else

_MAJOR = re.compile(r"cudnn[\w-]*?(?:\.so\.|64_)(\d)\b|cuDNN (\d)\.", re.IGNORECASE)
_COMPANION = re.compile(r"(?:lib)?(cublasLt|cublas|cudart|cufft|curand|nvrtc)(?:\.so\.|64_)(\d\d)")
_NUMBERED_AS_CUDA = ("cublasLt", "cublas", "cudart", "nvrtc")
_IN_A_WHEEL = re.compile(r"-?packages[/\\]|[/\\]torch[/\\]lib|[/\\]nvidia[/\\]cudnn[/\\](?:lib|bin)[/\\]")
_OF_THE_LOADERS_CACHE = re.compile(r"/(?:usr/)?lib(?:64|/\w+-linux-gnu)?/?$")
_ANOTHER_PART = re.compile(r": /\S{1,200}/libcudnn\w{1,40}\.so\.\d(?![.\d]*: (?!undefined))")
_FIRST_PYTORCH_WITH_9 = (2, 4)
_NEEDS_CUDA = re.compile(r"CUDA (\d\d)")
# By the major version that removed them. They come from the exports of 7.6.5, 8.9.7 and 9.19.
_REMOVED = {
    8: re.compile(r"cudnn(?:GetConvolution(?:Forward|Backward(?:Data|Filter))Algorithm|[GS]etRNNDescriptor(?:_v5)?)"),
    9: re.compile(
        r"cudnn(?:\w+PersistentRNNPlan|RNN[GS]etClip"
        r"|(?:Copy|Create|Destroy|Get|Set|Save|Restore)Algorithm\w*|(?:Find|Get|Set)RNN\w*Algorithm\w+"
        r"|RNN(?:Forward(?:Inference|Training)|Backward(?:Data|Weights))(?:Ex)?"
        r"|[GS]etRNN(?:Descriptor_v6|BiasMode|MatrixMathType|PaddingMode|ProjectionLayers)"
        r"|GetRNN(?:LinLayer\w+|(?:Params|TrainingReserve|Workspace)Size))"
    ),
}


def of_missing(finding: Finding, situation: Situation) -> None:
    if _ANOTHER_PART.match(finding.stated.get("error", "")):
        finding.details = ["The loader names a part that it has found, as it does where two copies of cuDNN are mixed."]
        of_mixture(finding, situation)
        finding.fixes = [replace(fix, is_guess=True) for fix in finding.fixes]
        return
    _of_missing_library(finding, situation)
    if "needs" in finding.stated and situation.is_windows:
        finding.details.append("It also needs Microsoft's Visual C++ Redistributable.")
    if "SUBLIBRARY" in (finding.status or "") and not finding.stated and situation.dialect.key != "julia":
        finding.fixes[1:1] = on_condition("a second cuDNN is mixed in", situation.cures("one_copy"))
    if "frozen" in situation.setup.hints and "cudnn" in finding.message.lower():
        finding.fixes[:0] = on_condition("the program is a bundle that lacks it", situation.cures("whole_bundle"))
    if "no_nvidia_gpu" in situation.setup.hints and not situation.setup.gpus:
        finding.fixes[:0] = on_condition("this machine has no NVIDIA GPU", situation.cures("on_the_cpu"))


def _of_missing_library(finding: Finding, situation: Situation) -> None:
    values = finding.stated
    library = values.get("missing") or values.get("library", "")
    if folder := _folder_that_has(library, situation):
        finding.code, finding.message = (
            "library-off-path",
            f"{library} is there, but {situation.title} does not look where it is",
        )
        finding.details, finding.fixes = [], situation.cures("that_folder", folder=folder, quoted=shlex.quote(folder))
        finding.fixes += versions.without_cudnn(situation)
    elif library.startswith(("zlibwapi", "libz.")):
        finding.details = ["cuDNN 8 needs zlib on Windows, and does not include it."] if "wapi" in library else []
        finding.fixes = situation.cures("zlib")
    elif library.startswith("libcuda.so"):
        _of_the_driver(finding, library, situation)
    elif library == "libnvrtc.so":
        finding.details = ["cuDNN 8 asks for NVRTC without its version, a name that NVIDIA's wheels lack."]
        finding.fixes = situation.cures("link_nvrtc", "toolkit_with_cudnn")
    elif companion := _COMPANION.match(library):
        _of_companion(finding, library, companion[1], int(companion[2]), situation)
    elif values.get("code") in ("126", "193") and situation.dialect.key != "julia":
        _of_windows(finding, library, values["code"], situation)
    elif library == "libcudnn.so" or (
        library == "cuDNN" and situation.framework is PADDLE and not situation.is_windows
    ):
        major = next(iter(situation.installed or situation.needed), None)
        finding.details = [
            "It asks for libcudnn.so without a version, a name that NVIDIA's wheels and runtime packages lack."
        ]
        link = situation.cures("unversioned", "any_unversioned", major=major)
        install = situation.cures("system_cudnn", version=major, major=major, for_cuda="")
        install += versions.matching(situation)
        finding.fixes = on_condition("cuDNN is installed", link) + on_condition("it is not", install)
        finding.fixes += situation.cures("find_library", library="libcudnn.so")
    elif not library or "cudnn" in library.lower():
        _of_cudnn(finding, library, values, situation)
        # A part that does not load for an unnamed reason may lack the driver.
        has_reason = "error" in values or "part_not_found" in situation.setup.hints
        if library == "libcudnn_cnn_infer.so.8" and situation.dialect.system is System.WSL and not has_reason:
            finding.fixes[:0] = on_condition("the error goes on to name libcuda.so", situation.cures("wsl_driver"))


def of_other_functions(finding: Finding, situation: Situation) -> None:
    """The cuDNN that was loaded lacks what the program asks for, and may be too old or too new."""
    symbol, loaded = finding.stated.get("symbol", ""), int(finding.stated.get("major") or 0)
    removed = next((major for major, names in _REMOVED.items() if names.fullmatch(symbol)), None)
    finding.fixes = situation.cures("without_search_path") + versions.matching_either_way(situation)[:1]
    if symbol:
        finding.fixes += on_condition("you built it from source", situation.cures("build_with_one"))
    likely = loaded or next(iter(situation.in_use), 0)
    if removed is None or 0 < likely < removed:
        return
    cures = situation.cures("without_removed_function", major=likely or removed, symbol=symbol)
    cures += situation.cures("before_the_removal", major=removed - 1)
    if loaded:
        finding.message, finding.fixes = f"the program asks for {symbol}, which cuDNN {removed} removed", cures
    else:
        finding.details.append(
            f"cuDNN {removed} removed that function. The error does not say which version was loaded."
        )
        later = [fix for cure in cures for fix in on_condition(f"cuDNN is {removed} or later", [cure])]
        finding.fixes = later + finding.fixes[-1:]


def _folder_that_has(library: str, situation: Situation) -> str | None:
    """People show the missing file in a wheel. On Windows a path in the text is rather the loader's own."""
    present = (file for file in situation.setup.files if file not in situation.setup.absent_files)
    found = (file for file in present if file.startswith("/") and file.endswith(f"/{library}"))
    folder = next((file.rpartition("/")[0] for file in found if _IN_A_WHEEL.search(file)), None)
    return folder if situation.framework not in (PYTORCH, JAX) else None  # which look there, so the file is gone


def of_onnx_runtime(finding: Finding, situation: Situation) -> None:
    """Its provider did not load, and it does not say for want of which library."""
    major, pytorch = next(iter(situation.needed), None), situation.version_of(PYTORCH)
    of_pytorch = PYTORCH.release(pytorch) if pytorch and "cpu" not in pytorch else None
    if major != 8 and of_pytorch and version_tuple(of_pytorch.cudnn or "") < (9,):
        finding.details.append(f"PyTorch {pytorch} brings cuDNN 8, and ONNX Runtime needs cuDNN 9 from 1.19.")
        finding.fixes = situation.cures("pytorch_with_9") + versions.other_release((8,), situation)
    elif major is None and situation.installed[:1] != (9,):
        later = or_else(
            situation.cures("cuda_with_cudnn", cuda="12 (13 from 1.27)", major=9), "or_earlier_onnx_runtime", situation
        )
        earlier = or_else(situation.cures("cuda_with_cudnn", cuda=11, major=8), "or_later_onnx_runtime", situation)
        finding.fixes += on_condition("it is 1.19 or later", later) + on_condition("it is older", earlier)
        finding.fixes += [replace(fix, is_guess=True) for fix in situation.cures("with_wheels")]
        finding.fixes += on_condition("it is missing", situation.cures("visual_cpp")) if situation.is_windows else []
    else:
        known = finding.fixes
        _of_cudnn(finding, "", {"needs": f"cuDNN {major or 9}."}, situation)
        finding.fixes[:0] = known


def _for_its_cuda(finding: Finding, major: int, cuda: int | None, situation: Situation) -> bool:
    """ONNX Runtime's provider also needs CUDA's libraries, and the text names another major version of those."""
    toolkit = next(iter(version_tuple(situation.setup.version_of("cuda") or "")), None)
    cuda = cuda or (situation.release.cuda if situation.release and not situation.built_for_cuda else None)
    if not cuda or toolkit == cuda or all(each.cuda != toolkit for each in ONNX_RUNTIME.releases):
        return False
    finding.details = [f"{situation.title} is usually built for CUDA {cuda}, and the text names CUDA {toolkit}."]
    own = situation.cures("cuda_with_cudnn", cuda=cuda, major=major)
    finding.fixes = on_condition(f"you have no CUDA {cuda}", own)
    release = versions.release_for_cuda(ONNX_RUNTIME, toolkit, situation)
    finding.fixes += on_condition(f"CUDA {toolkit} must stay", release or situation.cures("any_other_release"))
    finding.fixes += on_condition(f"you have CUDA {cuda} and cuDNN {major}", _folder_on_path(situation))
    return True


def _major_wanted(library: str, values: Mapping[str, str], situation: Situation) -> int | None:
    if library == "libcudnn.so.6.5":  # cuDNN 2 was named after its CUDA
        return 2
    texts = (library, values.get("needs", ""), *situation.setup.files)
    named = next(filter(None, map(_MAJOR.search, texts)), None)
    return int(named[1] or named[2]) if named else next(iter(situation.needed), None)


def _of_cudnn(finding: Finding, library: str, values: Mapping[str, str], situation: Situation) -> None:
    major, installed = _major_wanted(library, values, situation), situation.installed
    stated_cuda = _NEEDS_CUDA.search(values.get("needs", ""))
    cuda = int(stated_cuda[1]) if stated_cuda else None
    if major and not library and situation.framework is ONNX_RUNTIME and _for_its_cuda(finding, major, cuda, situation):
        return
    if situation.dialect.key == "julia" or major is None:
        finding.fixes = versions.matching(situation)[:1]
        finding.fixes += on_condition("its artifact lacks the file", situation.cures("artifact_again"))
        finding.fixes += on_condition("it is installed", situation.cures("own_preload", "folder_on_path"))
        return
    wanted = situation.needed if situation.needed[:1] == (major,) else (major,)
    install, upgrade = versions.install(wanted, situation, cuda), versions.without_cudnn(situation)
    if major == 9 and not installed:
        upgrade = or_else(upgrade, "or_older_whisper", situation)
    elif major == 8 and version_tuple(situation.version_of(PYTORCH) or "") >= _FIRST_PYTORCH_WITH_9:
        upgrade = or_else(upgrade, "or_older_pytorch", situation)
    finds_the_wheel = situation.framework in (PYTORCH, JAX) or (situation.framework is TENSORFLOW and major >= 9)
    to_the_wheel = situation.cures("own_preload", "wheel_on_path")
    if installed and installed[0] != major:
        finding.details = [f"{finding.message}."]
        finding.code = "framework-mismatch"
        there = f"cuDNN {dotted(installed)} {situation.words_for_installed}"
        finding.message = f"{situation.title} needs cuDNN {major}, but {there}"
        release = [] if upgrade and installed[0] > major else versions.other_release(installed, situation)
        if not (release or upgrade):
            release = situation.cures("other_build", version=installed[0], major=installed[0])
        finding.fixes = install[:1] + release if finds_the_wheel else upgrade + release + install[:1]
    elif finds_the_wheel:
        # A framework that is only mentioned may not be the one that failed.
        is_shown = situation.setup.dialects.get(situation.dialect.key)
        lacks_a_part = "part_not_found" in situation.setup.hints
        if lacks_a_part:  # cuDNN asks for its parts by their bare names
            install = on_condition("the file is missing", install)
        finding.fixes = install + ([] if is_shown else on_condition("another package asks for it", to_the_wheel))
        if lacks_a_part and not is_shown and situation.framework is PYTORCH:
            finding.fixes += _for_whisper(major, situation)
        finding.fixes += on_condition("the file is there", situation.cures("its_own_folder"))
        if is_shown and lacks_a_part:  # as where a package brings only the dispatcher
            apart = situation.cures("second_wheel", major=major, cuda=USUAL_CUDA, cublas="cublas")
            finding.fixes += on_condition("another package asks for it", apart)
    elif installed and situation.is_hearsay:
        finding.details = [f"cuDNN {dotted(installed)} is said to be installed, but no output in the text shows it."]
        finding.fixes = upgrade + on_condition("it is", _folder_on_path(situation))
        finding.fixes += on_condition("it is not", install) + _for_another_major(major, situation)
        finding.fixes += _find(library, major, situation)
    elif installed:
        finding.details = [f"{finding.message}."]
        finding.code = "library-off-path"
        finding.message = f"cuDNN {major} is installed, but {situation.title} does not look where it is"
        finding.fixes = (to_the_wheel if situation.wheel[:1] == (major,) else _folder_on_path(situation)) + upgrade
    else:
        finding.details = [
            f"Either cuDNN {major} is not installed, or it is in a folder where {situation.title} does not look."
        ]
        is_likely_a_wheel = situation.dialect.is_python and major >= 9
        in_the_wheel = or_else(situation.cures("wheel_on_path"), "or_preload", situation)
        on_path = in_the_wheel if is_likely_a_wheel else _folder_on_path(situation)
        pytorch = version_tuple(situation.version_of(PYTORCH) or "")
        lacks_a_dll = situation.is_windows and "part_not_found" in situation.setup.hints
        may_have_old_pytorch = pytorch < _FIRST_PYTORCH_WITH_9 if pytorch else situation.dialect.name is None
        if is_likely_a_wheel and lacks_a_dll and major == 9 and may_have_old_pytorch:
            install = or_else(install, "or_pytorch_with_9", situation)
        finding.fixes = upgrade + on_condition(f"you have no cuDNN {major}", install)
        finding.fixes += on_condition(f"you have cuDNN {major}", on_path)
        if "container" in situation.setup.hints:
            finding.fixes += on_condition("the container's image lacks it", situation.cures("image_with_cudnn"))
        if situation.dialect.name is None and "part_not_found" in situation.setup.hints:
            finding.fixes += _for_whisper(major, situation)
        finding.fixes += _for_another_major(major, situation) + _find(library, major, situation)


def _for_whisper(major: int, situation: Situation) -> list[Fix]:
    """Its wheels have the dispatcher without the parts, and most reports of a missing part are about it."""
    whisper = situation.cures("whisper_without_cudnn")
    whisper = or_else(whisper, "or_older_whisper", situation) if major == 9 else whisper
    return on_condition("this is faster-whisper or WhisperX", whisper)


def _for_another_major(major: int, situation: Situation) -> list[Fix]:
    """Most people who lack one major version of cuDNN have the next or the last."""
    if situation.framework is ONNX_RUNTIME and major in (8, 9):
        other = 9 if major == 8 else 8
        if release := versions.other_release((other,), situation):
            return on_condition(f"you have cuDNN {other}", release)
    return on_condition("you have another major version", situation.cures("any_other_release"))


def _folder_on_path(situation: Situation) -> list[Fix]:
    fixes = situation.cures("folder_on_path")
    return or_else(fixes, "or_dll_directory", situation) if situation.is_windows else fixes


def _find(library: str, major: int, situation: Situation) -> list[Fix]:
    dispatcher = f"cudnn64_{major}.dll" if situation.is_windows else f"libcudnn.so.{major}"
    return situation.cures("find_library", library=library if "." in library else dispatcher)


def _of_the_driver(finding: Finding, library: str, situation: Situation) -> None:
    if library != "libcuda.so":
        finding.fixes = on_condition("this is a container", situation.cures("container_gpu"))
        return
    finding.details = ["cuDNN 8 asks for the driver without its version, and the loader knows only libcuda.so.1."]
    under_wsl = situation.cures("wsl_driver")
    finding.fixes = under_wsl if situation.dialect.system is System.WSL else on_condition("this is WSL", under_wsl)
    finding.fixes += situation.cures("link_driver")


def _of_companion(finding: Finding, library: str, kind: str, number: int, situation: Situation) -> None:
    cuda = number if kind in _NUMBERED_AS_CUDA else situation.cuda or 12
    wheel = companion_wheel(kind, cuda) + ("" if cuda < 13 or kind not in _NUMBERED_AS_CUDA else f"=={cuda}.*")
    folder = component_of(kind) if cuda < 13 else f"cu{cuda}"
    values = {"library": library, "cuda": cuda, "wheel": wheel, "folder": folder}
    finding.fixes = (
        situation.cures("companion", "toolkit", **values)[:1] if cuda >= 11 else situation.cures("toolkit", **values)
    )
    toolkit = situation.setup.version_of("cuda")
    is_asked_by_cudnn = situation.framework is not ONNX_RUNTIME and kind == "cublasLt"
    other = situation.cuda if is_asked_by_cudnn else toolkit and int(toolkit.partition(".")[0])
    if is_asked_by_cudnn and other and other != cuda:
        finding.details = [f"This cuDNN is built for CUDA {cuda}, and the program runs on CUDA {other}."]
        finding.fixes[:0] = situation.cures("cudnn_for_cuda", cuda=other)
    elif situation.framework is ONNX_RUNTIME:
        finding.details = [f"This ONNX Runtime is built for CUDA {cuda}."]
        later = next((each for each in ONNX_RUNTIME.releases if each.cuda == (other or 12)), None)
        if later and later.cuda != cuda:
            build = versions.release_for_cuda(ONNX_RUNTIME, later.cuda, situation)
            finding.fixes[:0] = build if other else on_condition("you have CUDA 12", build)
        finding.fixes += situation.cures("own_preload") if cuda >= 12 else []


def _of_windows(finding: Finding, library: str, code: str, situation: Situation) -> None:
    is_pytorchs = "dll_of_pytorch" in situation.setup.hints
    if code == "193":
        finding.code, finding.details = (
            "broken-library",
            ["Code 193 means that this DLL, or one that it needs, is damaged or is for 32 bits."],
        )
        finding.fixes = situation.cures("own_install") if is_pytorchs else situation.cures("zlib", "one_whole_cudnn")
    elif is_pytorchs:
        finding.fixes = situation.cures("own_install", "visual_cpp")
    elif library.endswith("_8.dll") and "_ops_" not in library:  # which loads first, and so is the one to be missed
        finding.details = [
            "Code 126 means that this DLL, or one that it needs, was not found. cuDNN 8 needs zlibwapi.dll."
        ]
        finding.fixes = on_condition("zlibwapi.dll is missing", situation.cures("zlib"))
        finding.fixes += on_condition(f"{library} is", situation.cures("whole_on_path"))
        finding.fixes += situation.cures("find_zlib", library=library)
    else:
        _of_cudnn(finding, library, {}, situation)


def of_mixture(finding: Finding, situation: Situation) -> None:
    folders = (file.rpartition("/")[0] for file in situation.setup.files if not _IN_A_WHEEL.search(file))
    foreign = next(filter(None, folders), None)
    if conflict := versions.two_wheels(situation):
        finding.details, finding.fixes = [*finding.details, f"{conflict.message}."], conflict.fixes
    elif situation.is_windows:
        _of_windows_copies(finding, situation)
    elif foreign and any(file.startswith(foreign) and "tensor_ir" in file for file in situation.setup.files):
        finding.details.append("Some of NVIDIA's wheels lack the part tensor_ir, and cuDNN then takes another copy's.")
        finding.fixes = situation.cures(
            "remove_system_cudnn" if _OF_THE_LOADERS_CACHE.fullmatch(foreign) else "without_folder",
            "latest_wheel",
            folder=foreign,
            cuda=situation.cuda or USUAL_CUDA,
        )
    elif foreign and foreign.endswith("/bin/../lib"):  # the RPATH of conda's Python, which no variable turns off
        off_path = versions.on_condition("LD_LIBRARY_PATH is set", situation.cures("without_search_path"))
        finding.fixes = situation.cures("one_copy_with_conda") + off_path + _whole_again(finding, situation)
    elif foreign and _OF_THE_LOADERS_CACHE.fullmatch(foreign):
        finding.fixes = situation.cures("wheel_on_path", "remove_system_cudnn", "without_folder", folder=foreign)
    else:
        off_path = situation.cures("without_folder" if foreign else "without_search_path", folder=foreign)
        is_unknown_or_the_systems = not foreign or "conda" not in foreign
        finding.fixes = (
            or_else(off_path, "or_remove_system_cudnn", situation) if is_unknown_or_the_systems else off_path
        )
        finding.fixes += situation.cures("wheel_on_path") + _whole_again(finding, situation)


def _whole_again(finding: Finding, situation: Situation) -> list[Fix]:
    # PyTorch's issue 188892: the wheel that it pins may lack a part, and then installing the same again cures nothing.
    if is_kind(finding.status, "SUBLIBRARY_VERSION_MISMATCH"):
        latest = situation.cures("latest_wheel", cuda=situation.cuda or USUAL_CUDA)
        if situation.framework is PYTORCH:
            return or_else(latest, "or_reinstall", situation)
        if situation.dialect.name is None and latest:
            return on_condition("pip installed it", or_else(latest, "one_whole_cudnn", situation))
    return situation.cures("own_install", cuda=situation.cuda) or situation.cures("one_whole_cudnn")


def _of_windows_copies(finding: Finding, situation: Situation) -> None:
    """PyTorch has a cuDNN in its own folder, and Paddle takes NVIDIA's wheel."""
    wheel = next(iter(situation.wheels), None)
    has_pytorch = situation.framework is PYTORCH or situation.version_of(PYTORCH)
    if wheel and has_pytorch:
        finding.details.append(f"PyTorch has its own in torch\\lib, and {listing(situation.wheels)} is another.")
        one_copy = "same_windows_copies" if situation.version_of(PADDLE) else "one_windows_copy"
        finding.fixes = situation.cures(one_copy, "import_order", wheel=wheel)
    elif {"pytorch", "paddle"} <= situation.setup.dialects.keys():
        finding.fixes = situation.cures("same_windows_copies", "import_order", wheel="NVIDIA's wheel")
    else:
        in_wheel = "wheel_on_windows" in situation.setup.hints
        cures = situation.cures("without_wheel_copy" if in_wheel else "import_order")
        finding.fixes = on_condition("another framework, such as PyTorch, brings a cuDNN too", cures)
    finding.fixes += situation.cures("without_search_path", "own_install", cuda=situation.cuda)
