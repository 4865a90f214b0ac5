"""Optimizers, models and tasks that users bring."""
