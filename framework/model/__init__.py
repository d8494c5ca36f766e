"""Building a model and its tokenizer, its loss, and estimates of its cost."""
