"""Input as people save it, input past the limits, and input that is broken at random."""

import contextlib
import gzip
import json
import lzma
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudnndiag import InputError, diagnose_log
from cudnndiag.parse import limits
from tests.support import COMMAND, ENVIRONMENT, run
from tests.test_log import LOGS, PASTES, execution, log_text

SAMPLES = {file.name: file.read_bytes().decode().replace("\r\n", "\n") for file in sorted(PASTES.glob("*.txt"))}
SAMPLES |= {name: log_text(name) for name in ("workspace-too-small", "channel-mismatch", "missing-engines-library")}
SAMPLES["frontend"] = (LOGS / "torch-frontend-log.txt").read_text()


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n"))).encode()


def wrapped(line, width=80):
    return "\n".join(line[start : start + width] for start in range(0, len(line), width))


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: ("d\xe9but\n" + text.replace("  ", " \xa0")).encode("cp1252", "replace"),
    "code page 437": lambda text: text.encode("cp437", "replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz in gzip": lambda text: gzip.compress(lzma.compress(text.encode())),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "colours": each_line(lambda line: f"\x1b[1;31m{line[:9]}\x1b[0m{line[9:]}"),
    "no indentation": each_line(lambda line: re.sub(" +", " ", line).strip()),
    "trailing spaces": each_line(lambda line: line + " "),
    "blank lines": each_line(lambda line: line + "\n"),
    "quoted": each_line(lambda line: f"> > {line}"),
    "ci and rank": each_line(lambda line: f"2025-01-02T03:04:05.6789012Z trainer-1  | [rank3]: {line}"),
    "logger": each_line(lambda line: f"2025-01-02 03:04:05,678 INFO worker.py:12] {line}"),
    "unknown logger": each_line(lambda line: f"<job 17/node 4> -- {line}"),
    "wrapped": each_line(wrapped),
}
# These are wrapped or prefixed already, in a way that the change would make ambiguous.
AMBIGUOUS = {("wrapper-hard-wrap-xla-alloc.txt", "blank lines"), ("wrapper-hard-wrap-xla-alloc.txt", "no indentation")}


def essence(report):
    convolutions = [(case.conv, case.verdict, case.executions) for case in report.convolutions]
    return report.verdict, report.environment, convolutions, [(each.code, each.status) for each in report.findings]


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_sample_reads_the_same(tmp_path, form):
    differing = []
    for name, text in SAMPLES.items():
        (tmp_path / "saved").write_bytes(SAVED_AS[form](text))
        if (name, form) not in AMBIGUOUS and essence(diagnose_log(tmp_path / "saved")) != essence(
            diagnose_log(text=text)
        ):
            differing.append(name)
    assert differing == []


def test_ranks_that_write_in_turn():
    first, second = (SAMPLES[f"pytorch-dump-{name}.txt"].splitlines() for name in ("backward-data", "backward-filter"))
    mixed = "".join(f"[rank0]: {a}\n[rank1]: {b}\n" for a, b in zip(first, [*second, ""], strict=True))
    assert [case.conv.x[0] for case in diagnose_log(text=mixed).convolutions] == [48, 7]


def test_a_healthy_log_cut_anywhere_invents_no_failure():
    text = execution() * 2
    for cut in range(0, len(text) // 2, 7):
        assert diagnose_log(text=text[cut:]).verdict == "ok", cut
        assert diagnose_log(text=text[: len(text) - cut]).verdict == "ok", cut


def test_an_archive_that_was_cut_short_gives_what_it_has(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress((execution() * 3000).encode())[:-2000])
    report = diagnose_log(tmp_path / "log.gz")
    assert 2000 < report.convolutions[0].executions < 3000
    assert "could not be read to its end" in report.notices[0]


def test_a_folder_may_hold_other_files(tmp_path):
    (tmp_path / "rank0").mkdir()
    (tmp_path / "rank0/cudnn.log").write_text(execution())
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)) * 9)
    (tmp_path / "empty.log").touch()
    report = diagnose_log(tmp_path)
    assert (report.verdict, report.notices[0][:15]) == ("ok", "2 files skipped")


def test_standard_input_may_be_compressed():
    compressed = (LOGS / "channel-mismatch.log.xz").read_bytes()
    done = subprocess.run(
        [*COMMAND, "log", "-", "--format=json"], input=compressed, capture_output=True, env=ENVIRONMENT
    )
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["code"]) == (1, "channel-mismatch")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (bytes(range(256)) * 9, "binary file"),
        (b"\x1f\x8bnot gzip", "cannot be read"),
        (b"epoch 1: loss 0.3\nif (status == CUDNN_STATUS_BAD_PARAM)\n", "nothing in"),
        (b"x" * (limits.LONGEST_LINE + (1 << 19)), "which is the limit"),
        (b'cudnn {"context":' + b"[" * 100_000, "nested more than"),
    ],
    ids=["empty", "binary", "archive", "prose", "line", "nesting"],
)
def test_what_cannot_be_read_gets_a_sentence(tmp_path, content, words):
    (tmp_path / "input").write_bytes(content)
    done = run(["log", tmp_path / "input"])
    assert (done.returncode, done.stdout, done.stderr.count("\n"), words in done.stderr) == (2, "", 1, True)


def test_a_long_read_reports_its_progress(tmp_path):
    (tmp_path / "log").write_text(execution() * 500)
    steps = []
    diagnose_log(tmp_path / "log", progress=lambda what, done, total: steps.append(done / total))
    assert (steps == sorted(steps), len(set(steps)) > 3, steps[-1]) == (True, True, 1)


def test_too_many_convolutions(monkeypatch):
    monkeypatch.setattr("cudnndiag.parse.observed.MOST_CONVOLUTIONS", 5)
    with pytest.raises(InputError, match="distinct convolutions"):
        diagnose_log(text="".join(execution().replace("[2,", f"[{batch},") for batch in range(1, 7)))


def test_the_report_never_overwrites_its_input(tmp_path):
    (tmp_path / "log").write_text(execution())
    assert run(["log", tmp_path / "log", "--output", tmp_path / "log"]).returncode == 2
    assert (tmp_path / "log").read_text() == execution()


JUNK = [
    "",
    "0",
    "-1",
    "9" * 30,
    "4294967295",
    ",",
    "[",
    "]",
    "{",
    "}",
    "x",
    "\n",
    "nan",
    "1e999",
    "$(reboot)",
    "\u0663",
    "1,1,1,1,1,1",
]


@settings(max_examples=400)
@given(st.sampled_from(list(SAMPLES.values())), st.randoms(use_true_random=True))
def test_broken_input_never_gives_a_traceback(text, random):
    tokens = re.findall(r"\d+|\w+|\W", text[-9000:])
    numbers = [position for position, token in enumerate(tokens) if token.isdigit()] or [0]
    for _ in range(random.randint(1, 12)):
        tokens[random.choice(numbers) if random.random() < 0.7 else random.randrange(len(tokens))] = random.choice(JUNK)
    start, end = sorted(random.randrange(len(tokens)) for _ in range(2))
    tokens = random.choice(
        [tokens, tokens, tokens[start:], tokens[:end], tokens[:start] + tokens[end:], tokens[end:] + tokens]
    )
    with contextlib.suppress(InputError):
        report = diagnose_log(text="".join(tokens))
        assert all(report.render(format) for format in ("text", "markdown", "json", "junit"))
        fixes = [fix for finding in report.findings for fix in finding.fixes]
        assert all(re.fullmatch(r"[\w ,.=&+-]*", each.command or "", re.ASCII) for each in report.convolutions + fixes)
