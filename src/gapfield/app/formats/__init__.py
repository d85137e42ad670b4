"""Readers of table formats, and writers of replies."""
