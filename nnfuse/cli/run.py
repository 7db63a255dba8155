"""The `nnfuse run` command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nnfuse.cli.common import print_lines
from nnfuse.exceptions import InputError, format_count

if TYPE_CHECKING:
    from nnfuse.api import RunOptions
    from nnfuse.experiment.plan import Plan


@click.command("run", short_help="Cross-validate the study in a config, and write its tables.")
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The output directory; DIR/NAME for several configs. Default: results/NAME.",
)
@click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a config value, as in --set k=1..9 or --set cv.folds=5.",
)
@click.option("--control", metavar="LABEL", help="Test every method against this one.")
@click.option("--decimals", metavar="N", type=int, help="Decimals of the scores in the tables.")
@click.option("-v", "--verbose", is_flag=True, help="Print every table, not only the main ones.")
@click.option("-j", "--jobs", metavar="N", type=click.IntRange(min=1), help="Use at most N cores. Default: all.")
@click.option("--dry-run", is_flag=True, help="Check the configs and show the plan; run and write nothing.")
@click.option("--fresh", is_flag=True, help="Discard cached results and recompute everything.")
@click.option("--no-report", "report", flag_value=False, default=True, help="Skip report.html and the figures.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the tasks on this Dask cluster.")
@click.option(
    "--max-memory",
    metavar="GB",
    type=click.FloatRange(min=0, min_open=True),
    help="Refuse a study estimated to need more. Default: this machine's memory.",
)
def command(
    configs: tuple[Path, ...],
    output: Path | None,
    overrides: tuple[str, ...],
    control: str | None,
    decimals: int | None,
    verbose: bool,
    dry_run: bool,
    jobs: int | None,
    fresh: bool,
    report: bool,
    scheduler: str | None,
    max_memory: float | None,
) -> None:
    """Cross-validate each CONFIG, print its tables, and write them with a report.

    Completed tasks are cached, so a rerun computes only the missing ones.
    """
    from nnfuse.api import RunOptions
    from nnfuse.experiment.results.schema import get_table_files

    options = RunOptions(jobs=jobs, fresh=fresh, report=report, scheduler=scheduler, max_memory=max_memory)
    option_overrides = {"control": control, "decimals": decimals}
    overrides += tuple(
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in option_overrides.items() if value is not None
    )
    studies = _plan_studies(configs, output, overrides, options)
    failed_count, score_files = 0, dict[str, None]()
    for directory, plan in studies.items():
        if dry_run:
            _print_plan(directory, plan, options)
        elif study_failures := _run_study(directory, plan, options, verbose):
            failed_count += study_failures
            score_files[get_table_files(plan.config.task)["summary"]] = None
    if failed_count:
        raise click.ClickException(
            f"{format_count(failed_count, 'configuration')} failed; "
            f"see the error column of {' and '.join(score_files)}."
        )


def _plan_studies(
    configs: tuple[Path, ...], output: Path | None, overrides: tuple[str, ...], options: "RunOptions"
) -> dict[Path, "Plan"]:
    """Plan each config, keyed by output directory. The errors of all configs are raised together, before any run."""
    studies: dict[Path, Plan] = {}
    errors = []
    for config in configs:
        try:
            plan = options.build_plan(config, overrides)
            options.estimate_memory(plan)
            directory = (
                output if output and len(configs) == 1 else (output or Path("results")) / plan.config.directory_name
            )
            if studies.setdefault(directory, plan) is not plan:
                raise InputError(
                    f"{config} and an earlier config would both write to {directory}. Set a different `name` in one."
                )
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError("\n".join(errors))
    return studies


def _run_study(directory: Path, plan: "Plan", options: "RunOptions", verbose: bool) -> int:
    """Run one study, print its summary, and return the number of failed configurations."""
    from nnfuse.api import run_to_directory

    resume_command = "the same command without --fresh" if options.fresh else "the same command"
    resume_hint = f"Completed tasks are cached in {directory}. To resume, run {resume_command}."
    try:
        report = run_to_directory(directory, plan, options)
    except KeyboardInterrupt:
        click.echo(f"\nInterrupted. {resume_hint}", err=True)
        raise click.Abort from None
    except (OSError, MemoryError) as error:
        raise click.ClickException(f"{str(error) or 'Out of memory'}\n{resume_hint}") from error
    report.print_summary(verbose=verbose)
    click.echo(f"Wrote the tables{' and report.html' * options.report} to {directory}", err=True)
    return len(report.results.failed)


def _print_plan(directory: Path, plan: "Plan", options: "RunOptions") -> None:
    """Print what a run would compute, for `--dry-run`."""
    from nnfuse.api import open_task_cache
    from nnfuse.experiment.study import Study, describe_plan

    study = Study(plan, None if options.fresh else open_task_cache(directory))
    print_lines(describe_plan(study, options.estimate_memory(plan), options.core_count, directory).split("\n"))
