"""The on-disk format: commit, verification and clean-up. Private; only tensor code needs torch."""
