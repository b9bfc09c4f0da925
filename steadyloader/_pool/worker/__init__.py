"""What a worker does with a job, with user code and without, and how the result comes back."""
