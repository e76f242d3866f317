"""The Ray session, Ray Train workers, Ray Data reading, and resource checks."""
