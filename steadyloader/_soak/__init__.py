"""`steadyloader soak`: a trainer runs through seeded faults, and an observer outside judges it.

`trainer/` runs in the process under test, which is our own trainer or the user's script.
`observer/` injects the faults and runs the checks. The two communicate through a scratch folder:
`channel` carries the trainer's reports, and `orders` tells workers which faults to commit. The
engine calls into this package only through `hook`.
"""
