"""Time the README's commands with an empty and with a full kernel cache.

`python -m benchmarks.startup CHECKOUT...` also times other checkouts of nnfuse, in this Python environment.
"""

import compileall
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks.measure import NNFUSE_COMMAND, BenchmarkProcessError, time_call

REPOSITORY = Path(__file__).parent.parent
WARM_REPEATS = 3
RUN_COMMAND = "run glass.yaml --fresh -o results/glass"
FIT_COMMAND, PREDICT_COMMAND = "fit table.csv -o table.nnfuse", "predict table.nnfuse table.csv"
SMALL_RUN_COMMAND = "run small.yaml --fresh --no-report -o results/small"
SCENARIOS = [
    [RUN_COMMAND, "compare results/glass -o compared"],
    [FIT_COMMAND, PREDICT_COMMAND],
    [
        "describe glass",
        "describe table.csv",
        SMALL_RUN_COMMAND,
        "fit table.csv --k 5 -o knn.nnfuse",
        "predict knn.nnfuse table.csv",
    ],
]
"""Command sequences. Each starts with an empty kernel cache, which its commands share."""


def _write_inputs(directory: Path, checkout: Path) -> None:
    """Write a table of 500 rows and 10 features, a small config for it, and the checkout's glass config."""
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 10))).add_prefix("x").round(3)
    frame["class"] = np.where(frame["x0"] + frame["x1"] * frame["x2"] > 0, "a", "b")
    frame.to_csv(directory / "table.csv", index=False)
    (directory / "small.yaml").write_text("dataset: table.csv\nk: [1, 5]\n")
    (directory / "glass.yaml").write_text((checkout / "configs" / "glass.yaml").read_text())


def _copy_package(checkout: Path, destination: Path) -> Path:
    """Copy a checkout's package and data to `destination` and compile the bytecode, as an install does. Return it."""
    for name in ("nnfuse", "datasets"):
        shutil.copytree(checkout / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(destination, quiet=1)
    return destination


def _time_command(command: str, directory: Path, environment: dict[str, str]) -> float:
    """Return the wall-clock seconds of `nnfuse COMMAND`."""
    arguments = [*NNFUSE_COMMAND, *shlex.split(command)]
    seconds, process = time_call(
        lambda: subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)
    )
    if process.returncode:
        raise BenchmarkProcessError(f"nnfuse {command}: {process.stderr[-2000:]}")
    return seconds


def _time_scenario(commands: Sequence[str], checkout: Path, repeats: int) -> list[tuple[float, float]]:
    """Return the first time and the best of `repeats` further times for each command."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        _write_inputs(directory, checkout)
        package_directory = _copy_package(checkout, directory / "package")
        environment = os.environ | {"PYTHONPATH": str(package_directory), "NUMBA_CACHE_DIR": str(directory / "kernels")}
        times = [[_time_command(command, directory, environment) for _ in range(1 + repeats)] for command in commands]
    return [(first, min(later)) for first, *later in times]


def run_startup_benchmark(
    tiny: bool = False, other_checkouts: Sequence[Path] = (), repeats: int = WARM_REPEATS
) -> None:
    """Print each command's cold and warm seconds, and their ratios to those of each of `other_checkouts`."""
    checkouts = [checkout.resolve() for checkout in (REPOSITORY, *other_checkouts)]
    print("Seconds, cold / warm. A cold command has only the kernels of the earlier commands in its group.")
    for commands in [["describe glass"]] if tiny else SCENARIOS:
        times = [_time_scenario(commands, checkout, 1 if tiny else repeats) for checkout in checkouts]
        print()
        for command, ((cold, warm), *other_times) in zip(commands, zip(*times, strict=True), strict=True):
            print(f"nnfuse {command:52}{cold:7.2f} /{warm:6.2f}")
            for checkout, (other_cold, other_warm) in zip(checkouts[1:], other_times, strict=True):
                print(
                    f"    {checkout!s:55}{other_cold:7.2f} /{other_warm:6.2f}   "
                    f"ratio {cold / other_cold:.2f} / {warm / other_warm:.2f}"
                )


@click.command()
@click.argument("checkouts", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--repeats", type=click.IntRange(min=1), default=WARM_REPEATS, help="The number of warm runs.")
def main(checkouts: tuple[Path, ...], repeats: int) -> None:
    """Time this checkout's commands side by side with those of CHECKOUTS."""
    run_startup_benchmark(other_checkouts=checkouts, repeats=repeats)


if __name__ == "__main__":
    main()
