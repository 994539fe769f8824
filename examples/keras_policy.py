"""A host for Keras 3, to copy. The model must be built and compiled.

    config = model.optimizer.get_config() | {"name": None}
    KerasPolicy(policy, folder, config=config).fit(model, feed, (x, y))

functrain cannot see a Keras optimizer's settings, so it is the config that has an edit refused.
Keras cannot begin in mid-epoch, so it gets its batches from a `Feed`.
"""

import json
from pathlib import Path

import keras
import numpy as np
import torch
from attrs import evolve

import functrain as ft
from functrain.integrations import Embedding


class KerasPolicy(Embedding, keras.callbacks.Callback):
    def fit(self, model, feed, validation, **options):
        self.set_model(model)
        self.feed, self.validation = feed, validation
        if path := self.latest_checkpoint():
            self.restore(Path(path), weights_only=False)
            saved = json.loads(Path(path, "functrain.json").read_text())
            for variable, value in zip(self.seeds(), saved["seeds"], strict=True):
                variable.assign(value)
            self.load_state_dict(saved["record"])
        with self.closing_on_error():
            self.start({}, feed=feed)
            self.stream = torch.get_rng_state()
            if not self.state.stopped:
                model.fit(self.batches(self.state), shuffle=False, callbacks=[self], **options)
            self.finish()

    def batches(self, at):
        while True:  # Keras reads ahead, so this counts for itself
            if at.batch == self.feed.steps_per_epoch:
                at = evolve(at, epoch=at.epoch + 1, batch=0)
            yield tuple(each.numpy() for each in self.feed.at(at))
            at = evolve(at, step=at.step + 1, batch=at.batch + 1)

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 0:  # on torch, each fit has drawn a seed from the stream that dropout uses
            torch.set_rng_state(self.stream)

    def on_train_batch_end(self, batch, logs):
        self.model.reset_metrics()  # or the logs would be running means
        self.step(logs, last=(last := self.state.batch + 1 == self.feed.steps_per_epoch))
        if last:
            self.end_epoch()

    def seeds(self):
        return [each for each in self.model.variables if "seed_generator" in each.path]

    def set_rate(self, effect):
        if effect != ft.SetRate(effect.value):  # another setting, or a group
            super().set_rate(effect)
        self.model.optimizer.learning_rate = effect.value

    def evaluate(self):
        scores = self.model.evaluate(*self.validation, return_dict=True, verbose=0)
        self.model.reset_metrics()
        return {f"val_{name}": value for name, value in scores.items()}

    def save(self, folder, weights_only):
        if not all(np.isfinite(each).all() for each in self.model.get_weights()):
            raise ValueError("the weights hold NaN or infinity")
        self.model.save_weights(folder / "model.weights.h5")
        seeds = [each.numpy().tolist() for each in self.seeds()]
        saved = {"record": self.state_dict(), "seeds": seeds}
        (folder / "functrain.json").write_text(json.dumps(saved))

    def restore(self, folder, weights_only):
        optimizer = self.model.optimizer
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        rate = float(optimizer.learning_rate)
        self.model.load_weights(folder / "model.weights.h5")
        optimizer.learning_rate = rate

    def halt(self):
        self.model.stop_training = True
