"""The one process per home: start-up and its frontends."""
