def run() -> None:
    """Train."""
