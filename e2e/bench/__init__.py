"""The benchmark: `python -m e2e.bench --help`."""
