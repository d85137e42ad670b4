"""A fitted model: fitting, prediction, the card, reports and serialization."""
