"""Where a run keeps its files: a local disk, or an fsspec URL. No torch here."""
