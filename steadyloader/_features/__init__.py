"""Gathering a sample's attributes, and building the batch."""
