"""Forking the trainer as the template for workers with user code, and surviving a fork's traps.

A fork copies one thread, but all of the memory and descriptors. `locks` deals with what the other
threads held, `descriptors` and `connections` with what all workers would share, and `trainer_fork`
with the processes themselves.
"""
