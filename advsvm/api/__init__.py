"""The public functions of the core. Each reads its arguments, and calls on the layers below."""
