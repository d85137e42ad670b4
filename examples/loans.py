"""Write synthetic loan applications, of which about one in eighteen defaults.

Run it as `python examples/loans.py`. It writes three files to the current directory:

    loans.csv           the training data
    loans_january.csv   a later month, in which late payments have a larger effect
    loans_february.csv  the month after it
"""

import csv
import math
import random
from pathlib import Path

HOME_LOG_ODDS = {"own": -0.4, "mortgage": 0.0, "rent": 0.4}


def generate_application(
    loan_number: int, lateness_weight: float, rng: random.Random
) -> dict[str, object]:
    income, debt_ratio = rng.lognormvariate(10.6, 0.5), rng.betavariate(2, 5)
    late_payments, home = int(rng.expovariate(1.2)), rng.choice([*HOME_LOG_ODDS])
    has_income = rng.random() < 0.88
    log_odds = (
        -5.6
        + 6 * debt_ratio
        - (math.log(income) - 10.6)
        + 1.5 * (not has_income)
        + lateness_weight * late_payments
        + HOME_LOG_ODDS[home]
    )
    return {
        "loan_id": f"L{loan_number:05}",
        "income": round(income, -2) if has_income else None,
        "debt_ratio": round(debt_ratio, 3),
        "late_payments": late_payments,
        "home": home,
        "age": rng.randint(21, 70),
        "outcome": "bad" if rng.random() < 1 / (1 + math.exp(-log_odds)) else "good",
    }


def main() -> None:
    rng, first_number = random.Random(0), 1
    files = [("loans", 6000, 0.2), ("loans_january", 4000, 1.2), ("loans_february", 4000, 1.2)]
    for name, row_count, lateness_weight in files:
        records = [
            generate_application(first_number + row, lateness_weight, rng)
            for row in range(row_count)
        ]
        first_number += row_count
        with Path(f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, [*records[0]], lineterminator="\n")
            writer.writeheader()
            writer.writerows(records)


if __name__ == "__main__":
    main()
