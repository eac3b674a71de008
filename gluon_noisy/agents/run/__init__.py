"""A run: training and resuming it, its folder, and scoring or loading its policy."""
