"""A reader for each kind of record that a run leaves."""
