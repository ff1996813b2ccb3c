"""Ways to reach the daemon."""
