"""What a fork of the trainer inherits and must not use as it is.

A fork copies one thread, but all of the memory and descriptors. `locks` deals with what the other
threads held, and `descriptors` and `connections` with what all workers would otherwise share.
"""
