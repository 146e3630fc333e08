"""Benchmarks of dimred-dask against peer tools. See `python -m benchmarks --help`."""
