"""What several test modules share."""

import ctypes
import functools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from cudnndiag.cli.flags import described
from cudnndiag.cli.main import cli
from cudnndiag.commands.conclude import conclude
from cudnndiag.core.results.diagnosis import Diagnosis, NothingDone, OfText, Reading
from cudnndiag.live.examine import examine
from cudnndiag.ops.registry import syntax_named
from cudnndiag.render.report import Report

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, "-m", "cudnndiag"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


@functools.cache
def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


without_driver = pytest.mark.skipif(has_driver(), reason="is about a machine with no NVIDIA driver")


def run(arguments, env=None, **more):
    """The command line, in a process of its own."""
    words = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    return subprocess.run(
        [*COMMAND, *words], capture_output=True, text=True, env=ENVIRONMENT | (env or {}), timeout=500, **more
    )


def report_of(arguments, **more):
    """The exit code and the JSON report, which must fit the schema."""
    words = shlex.split(arguments) if isinstance(arguments, str) else list(arguments)
    done = run([words[0], "--format", "json", *words[1:]], **more)
    assert done.stdout, done.stderr
    return done.returncode, validated(json.loads(done.stdout))


def validated(report):
    try:
        import jsonschema
    except ImportError:  # a GPU machine without a network may lack it
        assert has_driver()
        return report
    jsonschema.validate(report, json.loads((ROOT / "cudnndiag/data/report.schema.json").read_text()))
    return report


def convs_of(flags):
    """The convolutions that these flags, or this whole printed command, describe."""
    problems = []
    for command in flags.split(" && "):
        _, name, *words = shlex.split(command if command.startswith("cudnndiag ") else f"cudnndiag conv {command}")
        syntax = syntax_named(name)
        problems += syntax.describe(described(cli.commands[name].make_context(name, words).params, syntax.options))
    return problems


def conv_of(flags):
    return convs_of(flags)[0]


def examined(session, problems):
    return conclude(examine(session, problems))


def made_up_report(verdict, evidence, summary, **parts):
    """For tests of the formats, with a verdict and a summary that nothing has earned."""
    topic = OfText(Reading.NO_WORK) if evidence == "log" else NothingDone.STOPPED
    return Report(**vars(conclude(Diagnosis(topic, evidence, **parts))) | {"verdict": verdict, "summary": summary})


def codes(report):
    findings = report["findings"] if isinstance(report, dict) else map(vars, report.findings)
    return [finding["code"] for finding in findings]
