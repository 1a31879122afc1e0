"""The classical SVM on clean rows. Start at ``pairs.py``."""
