"""The notebook recipe, in a real Jupyter kernel."""

import os

from jupyter_client.manager import start_new_kernel

from tests.test_docs import ROOT

CELL = """
import time, torch, functrain as ft
from functrain import policies

model = torch.nn.Linear(1, 1)
policy = ft.chain(policies.keep_latest(ft.every(seconds=600)), policies.stop_after(steps=5))
with ft.Runner(policy, "run", objects={"model": model}, trackers=[]) as runner:
    state = runner.start()
    print("from", state.step, flush=True)
    while not state.stopped:
        if state.step == 2:
            print("press the button", flush=True)
            time.sleep(2)
        state = runner.step(state)
    runner.finish(state)
"""


def test_the_interrupt_button_saves_and_running_the_cell_again_goes_on(tmp_path):
    def run_cell():
        printed = []

        def see(message):
            printed.append(message["content"].get("text", ""))
            if "button" in printed[-1]:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(CELL, output_hook=see, timeout=120)["content"]
        return "".join(printed), reply.get("ename")

    kernel, client = start_new_kernel(cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)})
    try:
        first, second = run_cell(), run_cell()
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert ("from 0" in first[0], first[1]) == (True, "KeyboardInterrupt")
    assert ("from 3" in second[0], second[1]) == (True, None)
