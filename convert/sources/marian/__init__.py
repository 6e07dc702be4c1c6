"""Reading Marian's .bin and .npz files."""
