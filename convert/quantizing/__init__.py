"""Choosing each tensor's type, and casting or rounding it to that type."""
