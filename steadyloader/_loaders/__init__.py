"""The PyG-facing classes. They join `_sampling` to `_pool`, and alone need torch."""
