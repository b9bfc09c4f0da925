"""The supervisor's decisions, without I/O: when a worker is hung, leaking or to be replaced."""
