"""The rewrites. Each file gives an identity, what it accepts, what it emits, and the way back."""
