"""The speed benchmarks. docs/performance.md has the method."""
