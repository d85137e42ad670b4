"""Benchmarks of the service over HTTP."""
