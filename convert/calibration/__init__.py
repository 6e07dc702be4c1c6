"""Rounding weights, and choosing their types, by what they do to a model's output."""
