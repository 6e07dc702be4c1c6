"""Coverage-guided fuzzing of every parser, with atheris."""
