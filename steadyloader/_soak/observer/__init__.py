"""The process that injects the faults and judges. For a script it needs no torch."""
