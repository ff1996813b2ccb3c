"""Agents as actors, and fleets as their supervisors."""
