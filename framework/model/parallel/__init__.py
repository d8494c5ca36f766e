"""Splitting a stock model over ranks: by its matrices, by its experts and by its depth."""
