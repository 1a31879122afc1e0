"""One file for each kind of `Family`, with both of its bounds. ``table.py`` lists them."""
