"""Optimizers and models that users bring."""
