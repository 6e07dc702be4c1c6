"""Getting a file's bytes into memory."""
