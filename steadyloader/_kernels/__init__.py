"""Graph tables, neighbor sampling and feature gather, in numpy and numba. Knows no processes."""
