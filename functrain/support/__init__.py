"""Private torch helpers that several layers share."""
