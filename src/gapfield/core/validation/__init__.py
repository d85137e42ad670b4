"""Splits, simulated missingness, cross-validation, metrics and prediction sets."""
