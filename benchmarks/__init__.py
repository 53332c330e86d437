"""`python -m benchmarks --help` lists them, and docs/figures.md gives the method."""
