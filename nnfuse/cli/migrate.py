"""The `nnfuse migrate` command."""

from pathlib import Path

import click

from nnfuse.exceptions import InputError, format_count


@click.command("migrate", short_help="Convert estimators pickled by nnfuse 0.1 or 0.2.")
@click.argument("input_path", metavar="OLD", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    "output_path",
    metavar="NEW",
    required=True,
    type=click.Path(path_type=Path),
    help="The file to write.",
)
@click.option("--force", is_flag=True, help="Overwrite NEW if it exists. OLD is never overwritten.")
def command(input_path: Path, output_path: Path, force: bool) -> None:
    """Convert the estimators in OLD, a file from pickle.dump or joblib.dump, to the current pickle format.

    They may be inside other objects, such as a Pipeline, a GridSearchCV or a dict.

    Loading a pickle runs the code that it contains. Migrate only files that you trust.
    """
    from nnfuse.estimators.migration import migrate_pickle
    from nnfuse.persistence.signature import has_model_signature
    from nnfuse.utils.atomic_write import would_overwrite

    if output_path.resolve().exists() and output_path.resolve().samefile(input_path):
        raise InputError(f"--output {output_path} is the input file, which is never overwritten. Choose another path.")
    if would_overwrite(output_path) and not force:
        raise InputError(f"--output {output_path} exists. Choose another path, or add --force to overwrite it.")
    if input_path.is_file() and has_model_signature(input_path):
        raise InputError(f"{input_path} is a model file, not a pickle. It needs no migration.")
    click.echo(f"Loading {input_path}. This runs the code in the pickle; migrate only files that you trust.", err=True)
    estimator_count = migrate_pickle(input_path, output_path)
    click.echo(f"Wrote {output_path} with {format_count(estimator_count, 'fitted estimator')} converted.", err=True)
