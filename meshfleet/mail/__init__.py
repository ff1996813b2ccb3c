"""Inboxes, receipts and councils."""
