"""Running jobs: one after another, side by side, on several devices, or on a cluster."""
