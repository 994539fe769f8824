"""Time and peak memory of `functrain replay` on long histories, each in a fresh process.

    python benchmarks/replay.py [--steps 1000000] [--only NAME ...]

Every step has a training loss and a rate. No policy stops early, so each reads to the end.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import functrain as ft
from functrain.journal.writer import Journal, start_line

POLICY = """
import functrain as ft
from functrain import policies, schedules

loss = ft.Monitor("val_loss", mode="min")
policy = ft.chain(
    policies.follow_schedule(schedules.constant(value=0.001)),
    policies.evaluate(ft.every(steps=1000)),
    policies.keep_top_k(loss, k=3),
    policies.keep_latest(ft.every(steps=1000), n=2),
    policies.early_stop(loss, patience=10**9),
    policies.stop_on_nonfinite(),
    policies.stop_after(steps=10**9),
    policies.restore_best(loss),
    policies.log_metrics(ft.every(steps=10)),
)
"""


def records(steps, period):
    """The score improves each time, which is the most work for a policy."""
    for step in range(1, steps + 1):
        scores = {"val_loss": 1 / step} if step % period == 0 else {}
        yield step, {"loss": 2 + math.sin(step), "lr": 0.001}, scores


def write_journal(folder, rows):
    journal = Journal(folder, "bench", start_line("bench", None, {}, ft.TrainState()))
    journal.waiting.append(ft.RunStarted())
    for step, training, scores in rows:
        journal.waiting.append(ft.StepEnded(0.0123456789))
        journal.waiting.append(ft.Measured(step, {"loss": training["loss"]}, training["lr"]))
        if scores:
            journal.waiting.append(ft.Evaluated(scores))
            journal.flush()
    journal.waiting.append(ft.RunEnded())
    journal.flush()
    journal.close()


def write_csv(folder, rows):
    with (folder / "metrics.csv").open("w") as file:
        file.write("epoch,loss,lr,step,val_loss\n")
        for step, training, scores in rows:
            score = scores.get("val_loss", "")
            file.write(f"{step // 1000},{training['loss']},{training['lr']},{step},{score}\n")


def write_trainer_state(folder, rows):
    with (folder / "trainer_state.json").open("w") as file:
        file.write('{"log_history": [')
        for step, training, scores in rows:
            entry = {"step": step, "epoch": step / 1000, **training, **scores}
            file.write(",\n" * (step > 1) + json.dumps(entry, indent=2))
        file.write("]}")


def write_event_file(folder, rows):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with (folder / "events.out.tfevents.0.bench").open("wb") as file:
        writer = RecordWriter(file)
        for step, training, scores in rows:
            for tag, value in (training | scores).items():
                event = Event(step=step, summary={"value": [{"tag": tag, "simple_value": value}]})
                writer.write(event.SerializeToString())


# A writer, and the steps between evaluations.
SOURCES = {
    "journal": (write_journal, 1000),
    "csv": (write_csv, 1000),
    "csv-scored-every-step": (write_csv, 1),
    "trainer-state": (write_trainer_state, 1000),
    "tensorboard": (write_event_file, 1000),
}


def measure(*arguments):
    """CPU seconds and peak megabytes of one command."""
    command = [sys.executable, "-m", "functrain", "replay", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6


def run(name, steps):
    write, period = SOURCES[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write(folder, records(steps, period))
        (folder / "policy.py").write_text(POLICY)
        patiences = ("--patience", 3, 5, 10, "--top-k", 3)
        results = {"--patience": measure(folder, "--monitor=val_loss", "--mode=min", *patiences)}
        if period > 1:
            results["--policy"] = measure(folder, "--policy", f"{folder / 'policy.py'}:policy")
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=SOURCES, default=list(SOURCES))
    options = parser.parse_args()
    print(f"{'source':22} {'replay':10} {'CPU s':>6} {'MB':>4}  time against a tenth of the steps")
    for name in options.only:
        short, long = run(name, options.steps // 10), run(name, options.steps)
        for way, (seconds, megabytes) in long.items():
            ratio = seconds / short[way][0]
            print(f"{name:22} {way:10} {seconds:6.1f} {megabytes:4.0f}  {ratio:.1f}", flush=True)


if __name__ == "__main__":
    main()
