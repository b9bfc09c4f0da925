"""Reading a user's graph: its types, its sorted edges, and its folder on disk."""
