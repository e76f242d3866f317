"""The ready-made Trainers, each a subclass on the one engine."""
