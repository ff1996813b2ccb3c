"""Workloads that only Meshfleet can run, with the gates that it must pass."""
