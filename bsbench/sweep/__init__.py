"""Running a command's jobs: one after another, side by side, or on a cluster."""
