"""From the model section of a config to a module with its initial weights."""
