"""The checker of training under a `Family`, of kernels, and of the classical SVM. Start at
``checker.py``; ``docs/trainers.md`` states what it proves."""
