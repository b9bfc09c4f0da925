"""The watchdog log: one schema, with its writer and its reader. Imports no torch or numpy.

A *run* is the log of one trainer process, and its *parts* are the files that rotation splits it
into. Each part starts with the run's *header*, a `RunRecord`. A *job* is the runs of all ranks that
were launched together. A *sample* is a periodic measurement of a loader and its processes.
"""
