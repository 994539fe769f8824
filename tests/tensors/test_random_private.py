import random

from functrain.tensors.random_private import python_stream, set_python_stream


def test_a_copy_of_pythons_stream_is_its_whole_state():
    for draws in (0, 1, 311, 312, 1000):
        random.seed(draws)
        for _ in range(draws):
            random.gauss()  # which keeps a spare one after every other call
        state, copy = random.getstate(), python_stream()
        random.seed(99), random.gauss()
        set_python_stream(copy)
        assert random.getstate() == state, "Python has changed Random. Update random_private.py"
