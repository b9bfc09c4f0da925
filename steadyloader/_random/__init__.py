"""Random keys, and the seeding of the global generators that makes user code repeatable."""
