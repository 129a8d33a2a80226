"""Holds `--speed` to its targets, on Hopper with cuDNN 9.19.0 and PyTorch: `python -m benchmarks.slow_layers`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import HERE, TOOL, row
from cudnndiag import convolution
from cudnndiag.core.suites import Layer
from cudnndiag.ops.suite_files import suite_text

CHANNELS_LAST = ["--pad", "1", "--dtype", "f16", "--layout", "nhwc"]
DEPTHWISE = ["conv", "--shape", "2,64,32,56,56", "--filter", "64,1,3,3,3", "--groups", "64", *CHANNELS_LAST]
RESNET = ["conv", "--shape", "64,64,56,56", "--filter", "64,64,3,3", *CHANNELS_LAST]


def with_speed(words):
    """The report, its speed findings, and the seconds that it took."""
    started = time.perf_counter()
    report = json.loads(subprocess.check_output([*TOOL, *words, "--speed", "--format", "json"]))
    return report, [each for each in report["findings"] if each["category"] == "speed"], time.perf_counter() - started


def resnet50(**options):
    """Its 23 distinct convolutions, at a batch of 64."""
    sizes, channels, side = {(3, 64, 224, 7, 2): None}, 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        first = [(channels, width, side, 1, 1), (width, width, side, 3, stride), (channels, 4 * width, side, 1, stride)]
        channels, side = 4 * width, side // stride
        later = [(width, channels, side, 1, 1), (channels, width, side, 1, 1), (width, width, side, 3, 1)]
        sizes |= dict.fromkeys(first + later)
    return [
        Layer(
            f"{c}-to-{k}-{r}x{r}-at-{h}",
            convolution(shape=(64, c, h, h), filter=(k, c, r, r), pad=r // 2, stride=stride, dtype="f16", **options),
        )
        for c, k, h, r, stride in sizes
    ]


def slow_layer():
    _, findings, _ = with_speed(DEPTHWISE)
    finding = next(each for each in findings if each["code"] == "slow-engine")
    fix = finding["fixes"][0]
    met = fix["proof"] == "executed" and fix["speedup"] > 20
    yield row("the depthwise 3-D layer's fix", f"{fix['speedup']:.0f} times, {fix['proof']}", "20 times", met)
    script = [sys.executable, HERE / "depthwise_3d.py"]
    before, after = (float(subprocess.check_output([*script, advice])) for advice in ("", fix["pytorch"]))
    measured = f"{before:.1f} ms to {after:.1f} ms, of a promised saving of {finding['saving_ms']:.1f} ms"
    yield row(f"{fix['pytorch']}, in a script", measured, "half of it", before - after >= finding["saving_ms"] / 2)


def fine_layer():
    _, findings, seconds = zip(*(with_speed(RESNET) for _ in range(10)), strict=True)
    alarms = [each["message"] for own in findings for each in own]
    yield row("ten runs on a ResNet layer", f"{len(alarms)} findings {alarms or ''}", "none", not alarms)
    yield row("conv --speed, the longest of those", f"{max(seconds):.1f} s", "10 s", max(seconds) <= 10)


def whole_model():
    with tempfile.TemporaryDirectory() as folder:
        suite = Path(folder, "resnet50.toml")
        suite.write_text(suite_text(resnet50()))
        report, findings, seconds = with_speed(["check", suite])
    measured = f"{seconds:.0f} s, {len(findings)} findings {report['notices'] or ''}"
    met = seconds <= 120 and all(case["timing"] for case in report["convolutions"])
    yield row(f"check --speed, ResNet-50's {len(report['convolutions'])} passes as NCHW", measured, "120 s", met)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (slow_layer, fine_layer, whole_model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; default: all")
    results = [met for name in parser.parse_args().groups or groups for met in groups[name]()]
    sys.exit(0 if all(results) else 1)
