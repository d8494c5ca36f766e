"""One HTML page about one run or several, with no script and nothing to fetch."""
