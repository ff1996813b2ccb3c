"""Mailboxes, restart policies and supervisors. Nothing here knows what an agent is."""
