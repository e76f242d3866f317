"""The parts of a sweep that need no Ray: its directory, and what a worker does for its trials."""
