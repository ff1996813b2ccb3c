"""Ranking agents against a description of work."""
