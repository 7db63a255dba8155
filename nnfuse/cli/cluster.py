"""The `nnfuse cluster` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from nnfuse.cli.common import add_data_options, print_json

if TYPE_CHECKING:
    from nnfuse.data import DataSource


@click.command("cluster", short_help="Group the rows of a data set into clusters.")
@click.option(
    "--k", "-k", metavar="K", help="The number of clusters. A list is chosen from by silhouette. Default: 2..10."
)
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(path_type=Path), help="Write each row's cluster as CSV."
)
@click.option("--model", metavar="FILE", type=click.Path(path_type=Path), help="Save a model for `nnfuse predict`.")
@click.option("--force", is_flag=True, help="Overwrite FILE even if this command did not write it.")
@click.option("--clusterer", metavar="NAME", default="knn-pso", help="See `nnfuse list clusterers`. Default: knn-pso.")
@click.option("--metric", metavar="NAME", help="The distance metric. Default: euclidean.")
@click.option("--scale", metavar="NAME", help="auto, minmax, maxabs, standard, robust or none.")
@click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any other parameter, as in --set particles=30."
)
@click.option("--json", "as_json", is_flag=True, help="Print the scores and the profiles as JSON.")
@click.option("--seed", metavar="N", type=click.IntRange(0, 2**32 - 1), default=0, help="The random seed. Default: 0.")
@click.option("-j", "--jobs", metavar="N", type=click.IntRange(min=1), help="Use at most N cores. Default: all.")
@add_data_options(target_help="A column of known classes, which is used only for scores. Default: none.")
def command(
    source: DataSource,
    output: Path | None,
    model: Path | None,
    force: bool,
    clusterer: str,
    assignments: tuple[str, ...],
    as_json: bool,
    seed: int,
    jobs: int | None,
    **parameters: str | None,
) -> None:
    """Cluster the rows of DATA, and print a profile of each cluster.

    DATA is a file, a bundled name or openml:ID. Every column of a file is a feature, except for identifiers and the
    --target column. With -o -, the CSV replaces the profiles on standard output.
    """
    from threadpoolctl import threadpool_limits

    from nnfuse.experiment.study import count_local_cores
    from nnfuse.persistence.model_file import check_model_output
    from nnfuse.utils.atomic_write import write_atomically
    from nnfuse.utils.parallel import use_cores
    from nnfuse.workflows.assign_clusters import build_saved_clusterer
    from nnfuse.workflows.cluster import check_clusters_output, cluster_source, format_clusters_csv
    from nnfuse.workflows.cluster_profile import print_cluster_summary, summarize_clusters

    is_stdout = output == Path("-")
    if is_stdout and as_json:
        raise click.UsageError("-o - and --json would both write to standard output. Give -o a file name.")
    if output and not is_stdout:
        check_clusters_output(output, Path(source.location).expanduser(), force)
    if model:
        if output and output.resolve() == model.resolve():
            raise click.UsageError(f"-o and --model cannot both write to {model}.")
        check_model_output(model)
    given_parameters = {name: text for name, text in parameters.items() if text is not None}
    with use_cores(count_local_cores(jobs)), threadpool_limits(1):
        result = cluster_source(source, clusterer, given_parameters, assignments, seed)
        if model:
            with write_atomically(model) as stream:
                build_saved_clusterer(result).write(stream)
            click.echo(f"Wrote {model}, which contains the training rows.", err=True)
        if is_stdout:
            click.echo(format_clusters_csv(result), nl=False)
            return
        summary = summarize_clusters(result)
    if output:
        with write_atomically(output) as stream:
            stream.write(format_clusters_csv(result))
    if as_json:
        print_json(summary)
    else:
        print_cluster_summary(summary)
    click.echo(f"Wrote {output}" if output else "To write each row's cluster, add -o FILE.", err=True)
