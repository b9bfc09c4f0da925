"""From the records of a log to findings: hangs, crashes, leaks, waiting and the ending."""
