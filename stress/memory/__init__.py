"""The memory benchmarks. docs/memory.md has the method."""
