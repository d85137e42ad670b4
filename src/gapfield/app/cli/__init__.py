"""The `gapfield` command. Its flags derive from `core.options`.

Each subcommand imports its implementation when it runs, so that `--help` is fast.
"""

import atexit
import gc
import sys
from collections.abc import Callable, Container
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from gapfield import __version__
from gapfield.app.process import limit_blas_threads, use_system_allocator
from gapfield.core.errors import GapfieldError
from gapfield.core.options import (
    CellRules,
    EvaluateOptions,
    FieldRules,
    FileOptions,
    FitOptions,
    PredictOptions,
    QueryRules,
    Syntax,
    TableRules,
    get_options,
)

Callback = Callable[..., None]

FILE = click.Path(path_type=Path, readable=False)
SERVICE_OPTIONS = ("like", "against", "dataset_version", "remove", "wait")
"""These refer to the service's store. The flags `--like` and `--against` take files instead."""


def format_flag(name: str) -> str:
    """Return the flag that sets the parameter `name`."""
    return "--" + {"options": "option", "methods": "method"}.get(name, name).replace("_", "-")


def add_flags(*groups: type, exclude: Container[str] = ()) -> Callable[[Callback], Callback]:
    """Return a decorator that adds a flag for each option that `groups` declare."""

    def decorate(callback: Callback) -> Callback:
        for option in reversed([option for group in groups for option in get_options(group)]):
            if option.name in SERVICE_OPTIONS or option.name in exclude:
                continue
            if option.default is False:
                flag = format_flag(option.name)
                callback = click.option(flag, is_flag=True, default=None, help=option.description)(
                    callback
                )
            else:
                callback = click.option(
                    format_flag(option.name),
                    option.name,
                    type=float if option.annotation == float | None else str,
                    metavar="|".join(option.choices) or option.metavar,
                    multiple=option.syntax not in (Syntax.SCALAR, Syntax.COLUMN),
                    help=option.description,
                )(callback)
        return callback

    return decorate


add_file_flag = partial(click.option, metavar="FILE", type=FILE)
add_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
add_model_argument = click.argument("model", type=FILE)
add_queries_argument = click.argument("queries", type=FILE)
add_query_flags = add_flags(FieldRules, CellRules, FileOptions)
add_store_flag = click.option(
    "--store",
    metavar="URL",
    help="sqlite:///FILE, redis://, rediss://, redis+cluster:// or redis+sentinel://.",
    show_default="a SQLite file in the user data directory",
)


@click.group(context_settings={"max_content_width": 100})
@click.version_option(__version__, message="gapfield %(version)s")
@click.pass_context
def commands(context: click.Context) -> None:
    """Classify records with missing fields."""
    if context.invoked_subcommand != "serve":
        gc.set_threshold(50_000)  # Frequent collections during the imports slow startup by 10%.


@commands.command()
@click.argument("train", type=FILE)
@add_file_flag("--output", required=True, help="The model file to write.")
@add_file_flag("--like", help="A model whose columns, kinds, method and options are inherited.")
@add_flags(TableRules, FitOptions, CellRules, FileOptions)
@click.option("--include-rows", is_flag=True, help="Store the training table in the file.")
@add_json_flag
def fit(
    train: Path, output: Path, like: Path | None, include_rows: bool, as_json: bool, **flags: Any
) -> None:
    """Fit a model to the table TRAIN, and save it."""
    from gapfield.app.cli import model_commands

    model_commands.run_fit(train, output, like, include_rows, as_json, flags)


@commands.command()
@add_model_argument
@add_queries_argument
@add_file_flag("--output", help=".csv, .parquet, .json or .jsonl.", show_default="CSV on stdout")
@add_flags(QueryRules, PredictOptions, exclude=["about", "sources", "prices"])
@add_query_flags
@add_flags(TableRules, FitOptions, exclude=["key", "name"])
def predict(model: Path, queries: Path, output: Path | None, **flags: Any) -> None:
    """Classify the records in QUERIES, a file of any length.

    MODEL is a model file or, with --target, a table to fit first.
    """
    from gapfield.app.cli import model_commands

    model_commands.run_predict(model, queries, output, flags)


@commands.command()
@add_model_argument
@add_queries_argument
@add_file_flag("--output", help=".json or .jsonl.", show_default="JSON on stdout")
@add_flags(QueryRules, PredictOptions)
@add_query_flags
@add_flags(TableRules, FitOptions, exclude=["key", "name"])
def explain(model: Path, queries: Path, output: Path | None, **flags: Any) -> None:
    """Report the evidence for each prediction.

    MODEL is a model file or, with --target, a table to fit first.
    """
    from gapfield.app.cli import model_commands

    model_commands.run_explain(model, queries, output, flags)


@commands.command()
@add_model_argument
@add_queries_argument
@add_query_flags
@add_json_flag
def drift(model: Path, queries: Path, as_json: bool, **flags: Any) -> None:
    """Show how QUERIES differ from the training rows."""
    from gapfield.app.cli import model_commands

    model_commands.run_drift(model, queries, as_json, flags)


@commands.command(options_metavar="[OPTIONS] [MODEL]")
@click.argument("paths", metavar="TABLE", type=FILE, nargs=-1, required=True)
@add_flags(EvaluateOptions)
@add_file_flag("--against", help="With MODEL: another model to compare it with.")
@add_json_flag
@add_query_flags
@click.option("--method", "methods", metavar="M", multiple=True, help="Repeat to compare methods.")
@add_flags(TableRules, FitOptions, exclude=["key", "name", "method"])
@click.option(
    "--scenario",
    type=click.IntRange(1, 4),
    help="Where cells are hidden: 1 queries (the default), 2 training rows, 3 labels too, 4 both.",
)
@click.option("--folds", type=click.IntRange(2, 100), show_default="3")
@click.option("--seed", type=click.IntRange(0), show_default="0")
@add_file_flag("--plot", help="Plot the curves: .png, .svg or .pdf.")
def evaluate(paths: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Score a model, or cross-validate methods.

    TABLE contains labeled records. With a MODEL file, that model is scored on them. Without one,
    each method is cross-validated on them at each deficiency level.
    """
    if len(paths) > 2:
        raise click.UsageError(f"Expected TABLE or MODEL TABLE, got {len(paths)} arguments.")
    from gapfield.app.cli import cross_validation, model_commands

    if len(paths) == 2:
        model_commands.run_evaluate(paths[0], paths[1], as_json, flags)
    else:
        cross_validation.run_comparison(paths[0], as_json, flags)


@commands.command()
@click.option("--host", help="The address to listen on.", show_default="127.0.0.1")
@click.option("--port", type=int, show_default="8000")
@click.option("--workers", type=int, help="The number of server processes.", show_default="1")
@add_store_flag
@click.option("--no-auth", is_flag=True, help="Allow a non-loopback address without API keys.")
def serve(no_auth: bool, **flags: Any) -> None:
    """Run the service.

    Each flag is also an environment variable, such as GAPFIELD_STORE.
    """
    use_system_allocator()
    from gapfield.app.http import server
    from gapfield.app.settings import Settings

    server.serve(Settings.from_environment(no_auth=no_auth or None, **flags))


@commands.command(short_help="Accept a restored, emptied or replaced store.")
@add_store_flag
def accept_store(store: str | None) -> None:
    """Make running replicas accept a store that was restored, emptied or replaced."""
    from gapfield.app.settings import Settings
    from gapfield.app.store import open_store

    with closing(open_store(Settings.from_environment(store=store).store)) as connection:
        connection.accept_current_state()
        click.echo(f"Accepted {connection.name}.")


def main() -> None:
    limit_blas_threads()
    # Otherwise the interpreter spends 0.3 s at exit collecting the objects of imported modules.
    atexit.register(gc.freeze)
    try:
        commands(prog_name="gapfield")
    except GapfieldError as error:
        _exit_with_error(error.detail)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except MemoryError:
        _exit_with_error("There is not enough memory for this table.")


def _exit_with_error(message: str) -> None:
    sys.exit(f"gapfield: {' '.join(message.splitlines())}")
