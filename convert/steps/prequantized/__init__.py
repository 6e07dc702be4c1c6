"""Weights that other tools quantised: recognising them, and expanding them."""
