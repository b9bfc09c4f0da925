"""Watches the trainer's own process, and reports on each loader: log, counters and warnings."""
