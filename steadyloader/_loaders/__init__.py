"""The classes that users see, and the plan of where each stage of their batches runs."""
