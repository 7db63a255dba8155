"""The `nnfuse describe` command."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nnfuse.cli.common import add_data_options, print_json, print_lines
from nnfuse.exceptions import InputError

if TYPE_CHECKING:
    from nnfuse.data import DataSource, DiscoveredDataset


@click.command("describe", short_help="Summarise a data set or a saved model.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@add_data_options()
@click.argument("other_locations", nargs=-1, metavar="[DATA]...")
def command(source: DataSource, other_locations: tuple[str, ...], as_json: bool) -> None:
    """Show how DATA is parsed, its features and classes, and any leakage or data-quality warnings.

    DATA is a file, a bundled name, openml:ID, or a model from `nnfuse fit`. For several files, a directory or a glob
    pattern, each data set gets one line.
    """
    from nnfuse.data import DiscoveredDataset, discover_datasets, is_directory_or_pattern
    from nnfuse.workflows.describe import print_dataset_summary, summarize_dataset

    if other_locations or is_directory_or_pattern(source.location):
        _describe_datasets(source, discover_datasets(source.location, *other_locations), as_json)
    elif source.is_user_file and _is_model_file(source.location):
        _describe_model(Path(source.location).expanduser(), as_json)
    else:
        summary = summarize_dataset(source, DiscoveredDataset(source.name, source.location))
        if as_json:
            print_json(summary)
        else:
            print_dataset_summary(source, summary)


def _describe_datasets(source: DataSource, datasets: Sequence[DiscoveredDataset], as_json: bool) -> None:
    """Print the summaries of the readable data sets, then raise one error for all the others."""
    from nnfuse.workflows.describe import print_dataset_list, print_dataset_summary, summarize_dataset

    summaries, errors = [], []
    for dataset in datasets:
        try:
            summaries.append(summarize_dataset(source, dataset))
        except InputError as error:
            errors.append(str(error))
    if as_json:
        print_json(summaries)
    elif len(datasets) == len(summaries) == 1:
        print_dataset_summary(replace(source, location=datasets[0].location), summaries[0])
    elif summaries:
        print_dataset_list(summaries)
    if errors:
        raise InputError("\n".join(errors))


def _is_model_file(location: str) -> bool:
    """Test for a model file's signature. An unreadable path is left to the data reader, which names the cause."""
    from nnfuse.persistence.signature import has_model_signature

    with suppress(OSError, RuntimeError):
        path = Path(location).expanduser()
        return path.is_file() and has_model_signature(path)
    return False


def _describe_model(path: Path, as_json: bool) -> None:
    """Print the summary of a model file."""
    from nnfuse.workflows.model_summary import format_model_file, summarize_model_file

    if as_json:
        print_json(summarize_model_file(path))
    else:
        print_lines(format_model_file(path))
