"""Find a source's files, and read documents or tokens from them."""
