"""Per-CPU variants of a model, and the cache folder that workers share."""
