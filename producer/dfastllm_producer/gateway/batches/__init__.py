"""A batch's life: its input becomes a job, whose results become its output files."""
