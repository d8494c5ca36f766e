"""Using a trained model: loading, evaluating, generating and exporting."""
