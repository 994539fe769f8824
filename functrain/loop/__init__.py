"""The parts of an ordinary training loop. Their public names are in `functrain`."""
