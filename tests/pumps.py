"""Paths of the example tables."""

from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
PUMPS = EXAMPLES / "pumps.csv"
NEW_PUMPS = EXAMPLES / "new_pumps.csv"
TICKETS = EXAMPLES / "tickets.csv"
