"""The `meshfleet` command."""
