"""The ledger as a whole: its audit, export, import and pruning."""
