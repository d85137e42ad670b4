"""gapfield on tables with text and dates, posted as they are, beside the best of the peers."""

import time
import warnings
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from benchmarks.raw.scenarios import SCENARIOS, measure_skill, read_split
from benchmarks.report import print_header, print_row
from gapfield import GapfieldClassifier


def measure_table(path: Path, validation: bool) -> dict[str, float]:
    train, test = read_split(path, validation)
    start = time.process_time()
    model = GapfieldClassifier().fit(train.drop(columns="class"), train["class"])
    seconds, result = time.process_time() - start, measure_skill(model.predict_proba, train, test)
    card_error = 100 * model.card_["validation"]["accuracy"] - result["accuracy"]
    return result | {"seconds": seconds, "card_error": card_error}


def main(
    data: Annotated[Path, typer.Option(help="The directory of tables.")],
    peers: Annotated[Path, typer.Option(help="The output of benchmarks.raw.peers.")],
    validation: Annotated[
        bool, typer.Option(help="Test on the last quarter of the training rows, to try a design.")
    ] = False,
) -> None:
    warnings.filterwarnings("ignore", module="gapfield|benchmarks|__main__")
    paths, scenarios = sorted(data.glob("*.csv.gz")), list(SCENARIOS)
    GapfieldClassifier().fit(read_split(paths[0])[0][:1_000], "class")  # Load the kernels.
    results = pd.DataFrame(
        {path.name.removesuffix(".csv.gz"): measure_table(path, validation) for path in paths}
    ).T
    peer_results = pd.read_csv(peers, sep="\t", index_col=["table", "peer"])
    best = peer_results[scenarios].groupby("table").max()
    leads = results[scenarios] - best
    speedups = peer_results["seconds"].xs("skrub", level="peer") / results["seconds"]

    print_header("Skill (lead)", [*scenarios, "Card less test accuracy", "Fit beside skrub's"])
    for name, result in results.iterrows():
        cells = [f"{result[item]:.1f} ({leads.loc[name, item]:+.1f})" for item in scenarios]
        print_row(str(name), [*cells, f"{result['card_error']:+.1f}", f"{speedups[name]:.1f}x"])
    print_header("Mean skill", scenarios)
    means = peer_results[scenarios].groupby("peer").mean()
    for name, row in {"gapfield": results.mean(), "best peer": best.mean(), **means.T}.items():
        print_row(name, [f"{row[item]:.1f}" for item in scenarios])
    print_row("lead", [f"{lead:+.2f}" for lead in leads.mean()])


if __name__ == "__main__":
    typer.run(main)
