"""The watchdog log: one schema, with its writer and its reader. Imports no torch or numpy."""
