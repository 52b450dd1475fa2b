"""Comparisons with other tools. Run one with `python -m bench.NAME`; docs/benchmarks.md holds the results."""
