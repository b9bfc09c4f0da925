"""User code on its way to a worker, and running it there."""
