"""Reports name no person and no machine, and their commands still work."""

import json
import subprocess

import pytest

from cudnndiag import diagnose_log
from cudnndiag.commands.emitted_suites import suite_of_program
from cudnndiag.core.results.where import Where
from cudnndiag.render import personal_names
from cudnndiag.render.safe import safe, safe_command
from tests.test_log import execution

ERROR = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"


@pytest.fixture
def as_user(monkeypatch, tmp_path):
    def log_in(user):
        monkeypatch.setattr("getpass.getuser", lambda: user)
        monkeypatch.setattr("socket.gethostname", lambda: "box-17")
        monkeypatch.setenv("USER", user)
        monkeypatch.setenv("HOME", f"/home/{user}")
        for name in ("_home", "_user", "_host"):
            monkeypatch.setattr(personal_names, name, getattr(personal_names, name).__wrapped__)

    return log_in


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/graph/venv/lib", "~/venv/lib"),
        ("LD_LIBRARY_PATH=/home/other/a:/Users/b/c", "LD_LIBRARY_PATH=/home/<user>/a:/Users/<user>/c"),
        (r"C:\Users\Some One\cuda", r"C:\Users\<user>\cuda"),
        ("/gpfs/users/kim/env/lib and /scratch/kim", "/gpfs/users/<user>/env/lib and /scratch/<user>"),
        ("GPU=0 ; hostname=node-7 ; file", "GPU=0 ; hostname=<host> ; file"),
        ("GPU-1a2b3c4d-0000-1111-2222-333344445555", "GPU-<serial>"),
        ("/data/graph/env on box-17.lan, by graph@box-17", "/data/<user>/env on <host>.lan, by <user>@<host>"),
        ("the graph API in /tmp/run_graph_3 as graph_run", "the graph API in /tmp/run_<user>_3 as <user>_run"),
        ("n07:4411:4470 [0] NCCL WARN, [n07:04411] Signal", "<host>:4411:4470 [0] NCCL WARN, [<host>:04411] Signal"),
    ],
)
def test_names_in_a_text(as_user, text, shown):
    as_user("graph")
    assert safe(text) == shown


def test_an_account_that_names_nobody_leaves_paths_alone(as_user):
    as_user("nvidia")
    assert safe("/opt/env/site-packages/nvidia/cudnn/lib") == "/opt/env/site-packages/nvidia/cudnn/lib"


@pytest.mark.parametrize(
    "line",
    [
        "srun: error: lovelace-17: task 0: Segmentation fault (core dumped)",
        "srun: error: lovelace-[17-19]: tasks 0-3: Killed",
        "slurmstepd-lovelace17: error: *** STEP 12.0 ON lovelace17 CANCELLED AT 2026-01-01T10:00:00 ***",
        "Jan  2 10:00:01 lovelace17 kernel: NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.",
        "2026-01-01T10:00:00+00:00 lovelace42 kernel: NVRM: Xid (PCI:0000:01:00): 31",
        "[lovelace42:12345:0:12345] Caught signal 11 (Segmentation fault)",
        "lovelace42: RuntimeError: boom",
        "ERROR failed to connect to [lovelace42.cluster.edu]:29500",
        "FileNotFoundError: No such file or directory: /mnt/c/Users/Ada Lovelace/data/x.png",
        "PermissionError: [Errno 13] Permission denied: '/lustre/lab/lovelace/runs/a b'",
        "OSError: cannot write /n/projects/lovelace",
        *(
            f'Traceback (most recent call last):\n  File "{folder}/train.py", line 17, in <module>\n{ERROR}'
            for folder in (
                "/scratch/lovelace",
                "/mnt/nfs/lab/lovelace/code",
                "/home/lovelace",
                "/home/l/lovelace",
                r"D:\work\lovelace",
            )
        ),
    ],
)
def test_no_format_shows_them(line):
    report = diagnose_log(text=f"{execution()}{line}\n")
    shown = "".join(report.render(name, verbose=True) for name in ("text", "markdown", "json", "junit"))
    assert (report.verdict != "ok", "lovelace" in shown.lower()) == (True, False)
    assert "train.py" not in line or "train.py:17" in shown


def test_a_place_keeps_what_a_reader_needs():
    report = diagnose_log(text=execution())
    files = [
        "models/net.py",
        "/home/kim/project/net.py",
        "/app/net.py",
        "/x/kim/site-packages/timm/net.py",
        "/x/kim/net.py",
    ]
    report.cases[0].where = [Where(None, file, 3) for file in reversed(files)]
    shown = [place["file"] for place in json.loads(report.render("json"))["convolutions"][0]["where"]]
    assert shown[::-1] == ["models/net.py", "project/net.py", "/app/net.py", "timm/net.py", "net.py"]
    assert suite_of_program(report).layers[0].name == "net.py:3"


def test_a_printed_command_does_what_the_original_does(as_user, tmp_path):
    as_user("jsmith")
    (tmp_path / "home/other").mkdir(parents=True)
    command = (
        f"printf '%s\\n' /home/jsmith/a --out=/home/jsmith/b '/home/jsmith/c d' \"/scratch/jsmith/e\" "
        f"/tmp/cache_jsmith 'it'\"'\"'s jsmith' {tmp_path}/home/other/cudnn"
    )
    shown = safe_command(command)
    assert "jsmith" not in shown
    assert subprocess.check_output(["sh", "-c", shown]) == subprocess.check_output(["sh", "-c", command])
    assert safe_command("ls /home/nobody-here/x") == "ls /home/'<user>'/x"
    plain = "train --eval_key acc --conv_pass fwd db@model.backbone=resnet"
    assert safe_command(plain) == plain
