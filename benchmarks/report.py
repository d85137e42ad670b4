"""Prints results as Markdown tables, one row at a time."""


def print_row(name: str, cells: list[str]) -> None:
    print("| " + " | ".join([name, *cells]) + " |", flush=True)


def print_header(name: str, cells: list[str]) -> None:
    print()
    print_row(name, cells)
    print_row("---", ["---:"] * len(cells))
