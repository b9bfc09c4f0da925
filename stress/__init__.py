"""Fault injection, the demo and the benchmarks. None of it is part of the installed library."""
