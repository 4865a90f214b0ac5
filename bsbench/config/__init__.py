"""From the command line to validated settings. Nothing here imports torch."""
