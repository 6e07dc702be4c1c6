"""Converting tokenizers between the files that hold them."""
