"""Runs the speed benchmarks: the service against baselines, its endpoints, and the Python API."""

from enum import StrEnum
from typing import Annotated

import typer

from benchmarks import endpoints, frames
from benchmarks.http import comparison
from benchmarks.tables import DataOption


class Part(StrEnum):
    BASELINES = "rivals"
    ENDPOINTS = "calls"
    FRAMES = "frames"


def main(
    data: DataOption,
    part: Annotated[list[Part], typer.Option(help="Repeatable.")] = [*Part],  # noqa: B006
    table: Annotated[list[str], typer.Option(help="Repeatable.")] = comparison.TABLES,
    by_cpu_time: Annotated[bool, typer.Option(help="Use CPU time, on a loaded machine.")] = False,
    mlserver: Annotated[bool, typer.Option(help="Also install and time MLServer.")] = False,
) -> None:
    if Part.BASELINES in part:
        comparison.report_tables(data, table, by_cpu_time, mlserver)
    if Part.ENDPOINTS in part:
        endpoints.main()
    if Part.FRAMES in part:
        frames.main(data / "real")


if __name__ == "__main__":
    typer.run(main)
