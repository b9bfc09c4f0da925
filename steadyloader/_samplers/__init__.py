"""The samplers behind PyG's interface, with their seeds and options."""
