"""A supervised pool of workers. It runs opaque jobs and knows no graphs."""
