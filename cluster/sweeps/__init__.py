"""Sweeps: Ray Tune's domains, searchers and schedulers, over lanes of warm workers."""
