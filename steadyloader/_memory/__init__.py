"""Shared memory, reusable buffers, and objects in transit between processes."""
