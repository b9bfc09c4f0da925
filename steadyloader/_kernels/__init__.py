"""Graph tables, neighbor sampling and feature gather, in numpy and numba, within one process."""
