"""Batch jobs: submitting and requeueing them, and a run's status.

A scheduler is an entry in `SCHEDULERS` and a template of the same name. The rest only renders, submits, cancels and
queries through those, except for `requeue`, which serves the one scheduler that needs our help to restart a job.
"""
