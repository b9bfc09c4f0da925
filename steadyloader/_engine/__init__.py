"""Runs a batch's stages, inline or in the pool, in the epoch's order. It knows no graphs."""
