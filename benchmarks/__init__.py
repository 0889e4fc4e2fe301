"""Benchmarks. `python -m benchmarks --help` lists the settings; docs/performance.md the results."""
