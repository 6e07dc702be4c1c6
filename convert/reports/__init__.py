"""Describing, checking, comparing and packaging finished models."""
