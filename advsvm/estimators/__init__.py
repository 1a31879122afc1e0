"""scikit-learn shells: they read the user's options and data, and keep what ``fitting`` finds."""
