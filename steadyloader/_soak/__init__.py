"""`steadyloader soak`: a trainer runs through seeded faults, and an observer outside judges it.

`trainer/` runs in the process under test, which is our own trainer or the user's script, and only
reports. `observer/` injects the faults and runs the checks. The two meet in a scratch folder:
`channel` has what the trainer says, and `orders` what its workers are told to do.
The engine reaches all of that through `hook` alone.
"""
