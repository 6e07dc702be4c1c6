"""Reading PyTorch checkpoints without torch."""
