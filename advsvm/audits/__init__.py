"""The worst case of someone else's linear classifier. ``estimators/audit.py`` is the entry."""
