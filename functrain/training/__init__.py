"""The ordinary step, evaluation, weight averaging, `fit` and `find_lr`."""
