"""What happens around the steps: saving, evaluation, samples, metrics, stopping and stability."""
