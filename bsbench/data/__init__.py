"""Sources to tensors to batches. Nothing here trains."""
