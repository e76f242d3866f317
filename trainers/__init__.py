"""Trainer classes, the loop, checkpoints and the run directory. Nothing here imports Ray."""
