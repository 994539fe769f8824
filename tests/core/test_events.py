import pickle

import numpy as np
import pytest
import torch

import functrain as ft
from functrain.errors import ConfigError, MetricError, MonitorError


@pytest.mark.parametrize(
    "value",
    [1, True, np.float32(1), np.bool_(True), np.array(1), torch.tensor(1.0), torch.tensor(True)],
    ids=repr,
)
def test_any_kind_of_single_number_is_stored_as_a_float(value):
    for event in (ft.Evaluated({"x": value}), ft.Measured(1, {"x": value})):
        assert type(event.metrics["x"]) is float and event.metrics["x"] == 1


@pytest.mark.parametrize("value", ["0.5", None, [0.5], 1j, np.ones(2), torch.ones(1, 2)], ids=repr)
def test_a_string_or_a_vector_is_refused_by_name(value):
    with pytest.raises(MetricError, match="'val/loss'"):
        ft.Evaluated({"val": {"loss": value}})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (0.5, "must be a dict"),
        ({1: 0.5}, "name must be a non-empty string, got 1"),
        ({"": 0.5}, "non-empty string"),
        ({"a/b": 1.0, "a": {"b": 2.0}}, "two metrics are called 'a/b'"),
    ],
)
def test_metrics_need_distinct_names(metrics, message):
    with pytest.raises(MetricError, match=message):
        ft.Evaluated(metrics)


def test_an_event_keeps_its_own_copy_of_the_metrics():
    metrics = {"loss": 1.0}
    event = ft.Evaluated(metrics)
    metrics["loss"] = 2.0
    assert event.metrics == {"loss": 1.0}


def test_events_with_nan_compare_equal_also_after_pickling():
    event = ft.Measured(1, {"loss": float("nan")})
    assert pickle.loads(pickle.dumps(event)) == event == ft.Measured(1, {"loss": np.float32("nan")})


def test_a_failure_names_the_exception_and_its_bases():
    event = ft.Failed.from_exception(KeyError("x"))
    assert event.message == "KeyError: 'x'"
    assert event.kinds[:3] == ("builtins.KeyError", "builtins.LookupError", "builtins.Exception")


def test_a_missing_metric_lists_the_names_and_suggests_the_nearest():
    with pytest.raises(MonitorError) as caught:
        ft.Monitor("val/acc", mode="max").read({"val/loss": 1.0, "val/accuracy": 0.5})
    assert str(caught.value) == (
        "no metric 'val/acc' in this evaluation. It has: val/accuracy, val/loss. "
        "Did you mean 'val/accuracy'?"
    )


def test_a_function_monitor_is_known_by_its_name_and_reports_a_missing_metric():
    def gap(metrics):
        return metrics["val"] - metrics["fit"]

    monitor = ft.Monitor(gap, mode="min")
    assert (monitor.name, monitor.read({"val": 3.0, "fit": 1.0})) == ("gap", 2.0)
    with pytest.raises(MonitorError, match="no metric 'fit'"):
        monitor.read({"val": 3.0})


@pytest.mark.parametrize(
    ("metric", "mode", "message"),
    [
        ("loss", "auto", "mode must be one of 'min', 'max', got 'auto'"),
        ("", "min", "non-empty string"),
        (lambda metrics: 1, "min", "made with def"),
        (3, "min", "Got 3"),
    ],
)
def test_a_bad_monitor_fails_when_it_is_built(metric, mode, message):
    with pytest.raises(ConfigError, match=message):
        ft.Monitor(metric, mode=mode)
