"""A run's identity, folder, files and lock. Nothing here imports torch."""
