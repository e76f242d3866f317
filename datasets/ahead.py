"""Lets the Trainer tell when it is called from a function of data."""

from contextvars import ContextVar

is_running: ContextVar[bool] = ContextVar("is_running", default=False)
