"""How a neighbor is drawn. `sampler` is what Python calls, and `expand` is the compiled loop."""
