"""Running a loaded model on each device, and checking what it does."""
