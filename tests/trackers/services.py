"""What the services have, read back through their own files and clients."""

import json
from collections import defaultdict
from pathlib import Path

from mlflow import MlflowClient

from functrain.trackers.wandb_private import records


class WandBFiles:
    """All that `wandb sync` would send from a run's folder."""

    def __init__(self, folder):
        self.ids, self.exits, self.config, self.summary = set(), [], {}, {}
        self.curves, self.axes = defaultdict(list), {}
        for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
            for record in records(path):
                self.read(record)

    def read(self, record):
        if record.HasField("run"):
            self.ids.add(record.run.run_id)
            self.config |= items(record.run.config.update)
        if record.HasField("exit"):
            self.exits.append(record.exit.exit_code)
        self.axes[record.metric.glob_name] = record.metric.step_metric
        self.summary |= items(record.summary.update)
        row = items(record.history.item)
        for name, value in row.items():
            self.curves[name].append((row["trainer/global_step"], value))


def items(pairs):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in pairs}


def mlflow_runs(uri):
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("tests").experiment_id
    return client.search_runs([experiment], order_by=["start_time"])


def mlflow_curve(uri, run, name):
    points = MlflowClient(uri).get_metric_history(run.info.run_id, name)
    return [(each.step, each.value) for each in sorted(points, key=lambda p: (p.timestamp, p.step))]


def line(first, last, shift=0):
    return [(step, step + shift) for step in range(first, last + 1)]
