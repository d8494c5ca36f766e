"""A run's life across jobs: where it resumes, what may change, and which checkpoints it keeps and mirrors."""
