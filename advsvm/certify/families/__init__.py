"""The checker of training under a `Family`, of kernels, and of the classical SVM. Start at
``checker.py``; ``kinds/`` has what varies by adversary, and ``docs/trainers.md`` the theorem."""
