"""Steps from a source to a source: renaming, merging and expanding, all lazily."""
