"""Running a planned conversion as parallel jobs, checking its inputs and publishing it."""
