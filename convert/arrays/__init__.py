"""Lazy arrays: tensors that are read from their files one box at a time."""
