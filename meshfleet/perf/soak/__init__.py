"""Long, seeded, mixed work on real processes, with or without faults, and the checker that judges it."""
