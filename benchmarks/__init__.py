"""`python -m benchmarks --help` lists them, and docs/benchmarks.md gives the method."""
