"""Oversized configs are rejected quickly, with a message that names the limit."""

import json
import subprocess
import sys

import pytest

NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [{', '.join([f'*a{index - 1}'] * 9)}]\n" for index in range(1, 12)
)
REPEATED_MERGES = (
    "a0: &a0 {" + ", ".join(f"x{index}: 1" for index in range(5000)) + "}\nb: {<<: [" + "*a0, " * 20_000 + "]}"
)
CONFIG_BY_LIMIT_MESSAGE = {
    "200,000 bytes": "#" * 200_001,
    "20 levels": "k: " + "[" * 50_000 + "]" * 50_000,
    "of 20 levels": "a0: &a0 [x]\n" + "".join(f"a{index}: &a{index} [*a{index - 1}]\n" for index in range(1, 30)),
    "100,000 values": NESTED_ALIASES,
    "of 100,000 values": REPEATED_MERGES,
    "10,000,000 characters": f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 200}]",
    "10,000 values": "k: 1..999999999999",
    "configurations; the limit is 100,000": "classifier: knn-pso\nk: 1..100\nparticles: 2..100\niterations: 1..100",
    "the limit is 100,000": "k: 1..100\nlabel_noise: 0..1 step 0.0002",
    "the limit is 1,000,000": "k: 1..9000\nmetric: {name: minkowski, p: 1..9 step 0.01}\ntune: [k, metric]",
    "the limit is 10,000,000": "k: 1..100\ncv: {folds: 150, repeats: 1000}",
    "from 1 to 1,000": "cv: {repeats: 1e9}",
    "limit of 200,000,000": "dataset: tall.csv\ncv: {folds: 2, repeats: 1000}",
    "from 2 to 10,000": "cv: {folds: 1e9}",
    "of memory; the limit": "k: 1..100\ncv: {repeats: 1000}\npredictions: true",
}
RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys
from click.testing import CliRunner
from nnfuse.cli import main

resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
runs = [CliRunner().invoke(main, ["run", path, "-o", path + ".out"], catch_exceptions=False) for path in sys.argv[1:]]
print(json.dumps([(run.exit_code, run.stderr) for run in runs]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_each_limit_is_reported_within_memory_and_cpu_caps(write_file, tmp_path):
    configs = [
        write_file(f"{index}.yaml", text if "dataset" in text else f"dataset: iris\n{text}")
        for index, text in enumerate(CONFIG_BY_LIMIT_MESSAGE.values())
    ]
    write_file("tall.csv", "x,kind\n" + "0.5,a\n1.5,b\n" * 100_001)
    process = subprocess.run([sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *configs], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for expected_message, (status, message) in zip(CONFIG_BY_LIMIT_MESSAGE, json.loads(process.stdout), strict=True):
        assert (status, expected_message in message) == (2, True), message
    assert not list(tmp_path.glob("*.out"))
