"""Watchdog settings, the log, and the commands that read it. Imports no torch."""
