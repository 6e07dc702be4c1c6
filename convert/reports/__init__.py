"""Describing and comparing models."""
