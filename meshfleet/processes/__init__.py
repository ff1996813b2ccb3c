"""Launching, adopting and stopping agents: the only code that knows they are local processes."""
