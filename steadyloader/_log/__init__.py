"""Watchdog settings, and writing the log. Imports no torch."""
