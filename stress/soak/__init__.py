"""The stress harness: a trainer runs through seeded faults, and an observer outside judges it.

The trainer (`trainer`) only reports what it got. The observer (`observer`) injects the faults
(`schedule`, `injector`) and runs the checks (`batches`, `restarts`, `footprint`).
"""
