"""The scripts of `--repro torch`, run in PyTorch. The faults are those of cuDNN 9.19.0 on Hopper."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from cudnndiag import diagnose
from cudnndiag.rules.offers import errata_file
from tests.support import convs_of
from tests.test_gpu_runs import BAD_GRADIENT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]

FAULTY = {
    70: BAD_GRADIENT,
    78: "--shape 1,64,13,28 --filter 8,64,3,3 --pad 1,3 --dilation 1,3 --dtype f16 --pass dgrad --api graph",
}
DEPTHWISE = "--shape 2,8,10,10 --filter 8,1,3,3 --groups 8 --stride 2 --api graph"
HEALTHY = [
    *(f"{DEPTHWISE} --pass {name}" for name in ("fwd", "dgrad", "wgrad")),
    "--shape 2,8,9,9 --layout nhwc --dtype f16 --pass fwd --activation relu --post-pad 1 --offset 2",
    "--shape 2,8,5,6,7 --transposed --stride 2 --output-pad 1 --pass wgrad --api legacy --groups 2",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """All at once, since importing PyTorch takes most of the time."""
    folder = tmp_path_factory.mktemp("scripts")

    def script_for(report):
        return report.convolutions[0].repro

    def run(script, rules=None):
        variables = {"CUDNN_ERRATA_JSON_FILE": str(rules)} if rules else {}
        words = [sys.executable, "-c", script]
        return subprocess.run(words, capture_output=True, text=True, env=os.environ | variables, timeout=120)

    with ThreadPoolExecutor(10) as pool:
        reports = {key: diagnose(convs_of(flags), every=True, repro="torch") for key, flags in FAULTY.items()}
        running = {key: pool.submit(run, script_for(report)) for key, report in reports.items()}
        for key, rules in {"ruled": errata_file(reports[70]), "unruled": {"version": 1, "rules": []}}.items():
            (folder / key).write_text(json.dumps(rules))
            running[key] = pool.submit(run, script_for(reports[70]), folder / key)
        for flags in HEALTHY:
            running[flags] = pool.submit(run, script_for(diagnose(convs_of(flags), repro="torch")))
    return {key: future.result() for key, future in running.items()}


def engines_run(done):
    assert "elements are wrong" in done.stdout, done.stdout + done.stderr
    return json.loads(done.stdout.rpartition("engines ")[2].partition(":")[0])


@pytest.mark.parametrize("engine", FAULTY)
def test_a_faulty_engine_is_forced_and_wrong(results, engine):
    assert (engines_run(results[engine]), results[engine].returncode) == ([engine], 1), results[engine].stdout


@pytest.mark.parametrize("flags", HEALTHY)
def test_a_healthy_layer_goes_through_cudnn_and_passes(results, flags):
    done = results[flags]
    assert (done.returncode, ": 0 of " in done.stdout) == (0, True), done.stdout + done.stderr


def test_autotuning_obeys_the_errata_file(results):
    assert 70 in engines_run(results["unruled"])
    assert 70 not in engines_run(results["ruled"])
    assert results["ruled"].returncode == 0
