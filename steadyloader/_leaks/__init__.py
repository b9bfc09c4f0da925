"""Whether a process leaks (`trend`), and from which line (`finder`). It imports no torch or NumPy.

`trend` is the one judge of growth. `steadyloader report` gives it the log's samples, the soak gives
it readings of the process tree, and `growth_watch` gives it a process's own allocations.
"""
