"""The store, its single writer and the event log."""
