"""Runs models in transformers' layout with no recipe."""
