"""Measures where the time goes."""
