"""Checkpoints that the ranks of a training run saved in parts."""
