"""Whether a process leaks (`trend`), and from which line (`finder`). It imports no torch or NumPy.

All growth is judged by `trend`: the log's samples for `steadyloader report`, the process tree's
readings for the soak, and a process's own allocations for `growth_watch`.
"""
