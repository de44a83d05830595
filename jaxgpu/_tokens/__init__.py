"""Choosing, normalizing and packing the tokens of a batch of sequences."""
