"""What Marian's readers and writers share: its names, file layout and alphas."""
