"""Write the example tables: synthetic pump inspections and support tickets, with missing values.

Run it as `python examples/generate.py [OUTPUT_DIRECTORY]`.
"""

import csv
import random
import sys
from datetime import datetime, timedelta
from pathlib import Path

WEAR_BY_CONDITION = {"sound": 0.0, "worn": 1.0, "failing": 2.0}
CONDITION_WEIGHTS = (5, 3, 2)
OILS = ("clear", "dark", "milky")
OIL_WEIGHTS = {"sound": (8, 2, 0.3), "worn": (3, 6, 1), "failing": (1, 4, 5)}
MISSING_RATES = {
    "age_years": 0.1,
    "vibration": 0.25,
    "temperature": 0.15,
    "pressure": 0.2,
    "oil": 0.3,
}

COMPONENTS = ("checkout", "login page", "invoice export", "search", "mobile app", "dashboard")
SYMPTOMS = (
    ("has a typo", "could use a dark theme", "is hard to find", "needs a help link"),
    ("is slow", "shows stale numbers", "times out now and then", "logs a warning"),
    ("is down", "crashes on start", "loses saved data", "charges twice"),
)
CONTEXTS = ("", "since the update", "for one user", "on our test account", "for all customers")


def generate_inspection(pump_number: int, rng: random.Random) -> dict[str, object]:
    (condition,) = rng.choices([*WEAR_BY_CONDITION], CONDITION_WEIGHTS)
    wear = WEAR_BY_CONDITION[condition] + rng.gauss(0, 0.15)
    record: dict[str, object] = {
        "pump_id": f"P{pump_number:04}",
        "site": rng.choice(("north", "south", "harbour")),
        "age_years": max(0, round(rng.gauss(5 + 3 * wear, 3))),
        "vibration": round(rng.lognormvariate(0.7 + 0.5 * wear, 0.22), 1),
        "temperature": round(rng.gauss(58 + 3.5 * wear**2, 4)),
        "pressure": round(rng.gauss(6.0 - 0.6 * wear, 0.45), 1),
        "oil": rng.choices(OILS, OIL_WEIGHTS[condition])[0],
        "condition": condition,
    }
    return record | {name: None for name, rate in MISSING_RATES.items() if rng.random() < rate}


def generate_ticket(ticket_number: int, rng: random.Random) -> dict[str, object]:
    opened = datetime(2024, 1, 1) + timedelta(minutes=rng.randrange(500 * 24 * 60))
    severity, context = rng.randrange(len(SYMPTOMS)), rng.choice(CONTEXTS)
    plan, seats = rng.choice(("free", "team", "enterprise")), round(rng.lognormvariate(3, 1))
    urgency = 1.8 * severity + 1.5 * (context == CONTEXTS[-1]) + 1.5 * (opened.weekday() >= 5)
    urgency += (plan == "enterprise") + seats**0.5 / 5 + rng.gauss(0, 1)
    summary = f"The {rng.choice(COMPONENTS)} {rng.choice(SYMPTOMS[severity])} {context}"
    return {
        "ticket_id": f"T{ticket_number:04}",
        "opened": f"{opened:%Y-%m-%d %H:%M}",
        "summary": summary.strip() if rng.random() > 0.1 else None,
        "plan": plan if rng.random() > 0.2 else None,
        "seats": seats if rng.random() > 0.3 else None,
        "priority": "urgent" if urgency > 4.5 else "normal",
    }


def write_csv(path: Path, records: list[dict[str, object]], columns: list[str]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)


def main(output_directory: Path) -> None:
    rng = random.Random(0)
    records = [generate_inspection(pump_number, rng) for pump_number in range(1, 411)]
    columns = [*records[0]]
    write_csv(output_directory / "pumps.csv", records[:400], columns)
    write_csv(output_directory / "new_pumps.csv", records[400:], columns[:-1])
    tickets = [generate_ticket(ticket_number, rng) for ticket_number in range(1, 601)]
    write_csv(output_directory / "tickets.csv", tickets, [*tickets[0]])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
