"""Whether a process leaks (`trend`), and from which line (`finder`). It imports no torch or NumPy.

`trend` judges every series of readings: the log's samples for `steadyloader report`, the process
tree's readings for the soak, and a process's own allocations for `growth_watch`. Replacing a worker
needs no such verdict: `_pool/policy/usage.py` does so once the worker has grown by a fixed amount.
"""
