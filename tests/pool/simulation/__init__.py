"""The real `Policy` on a virtual clock, in a model of the world that a seed fills with faults.

`scenario` draws the settings, `world` keeps time, `shell`, `processes` and `trainer` are the
models, `faults` strikes them, `referee` holds the invariants, and `run` plays one seed through.
For a long run, see `python -m tests.pool.simulation --help`.
"""
