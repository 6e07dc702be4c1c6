"""Running models on the mapping, without torch."""
