"""Parsers for single cells: numbers, units, dates, categories and missing-value markers."""
