"""Keys, and the control of the global random generators that makes user code repeatable."""
