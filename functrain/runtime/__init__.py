"""The runner, its signals and its journal. Private; the journal loads without torch."""
