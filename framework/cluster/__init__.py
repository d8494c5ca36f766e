"""Batch jobs: submitting and requeueing them, a run's status, and the lease on its folder."""
