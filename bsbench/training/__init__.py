"""Training one model, on one device or many."""
