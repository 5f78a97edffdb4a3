"""Matplotlib figures that do not use pyplot's global state."""
