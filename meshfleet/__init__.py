"""Supervised fleets of coding agents."""

__version__ = "1.0.0"
