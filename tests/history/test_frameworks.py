"""Real runs with the frameworks' own early stopping, which replay must agree with."""

import re

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import history, policies

pytestmark = pytest.mark.filterwarnings("ignore")


def outcomes(path, name, patience, min_delta=0.0):
    """The stop and the two best steps, by both ways to replay."""
    monitor = ft.Monitor(name, mode="min")
    policy = ft.chain(
        policies.early_stop(monitor, patience=patience, min_delta=min_delta),
        policies.keep_top_k(monitor, k=2),
    )
    table = history.compare_patience(path, monitor, [patience], min_delta=min_delta, top_k=2)
    for result in (table[patience], history.replay(policy, path)):
        yield result.stopped_step, [score.step for score in result.state.top_k[name]]


@pytest.mark.parametrize(("patience", "min_delta"), [(3, 0.0), (2, 0.03)])
def test_replay_finds_the_stop_and_the_best_of_a_lightning_run(tmp_path, patience, min_delta):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
            self.net = torch.nn.Sequential(*layers)

        def loss(self, name, batch):
            loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log(name, loss, on_epoch=True)
            return loss

        def training_step(self, batch):
            return self.loss("train_loss", batch)

        def validation_step(self, batch):
            self.loss("val_loss", batch)

        def test_step(self, batch):
            self.loss("test_loss", batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 5e-3)

    def loader():
        inputs = torch.randn(32, 8)
        return DataLoader(TensorDataset(inputs, inputs[:, :1] + torch.randn(32, 1)), batch_size=8)

    torch.manual_seed(0)
    callbacks, loggers = lightning.callbacks, lightning.loggers
    keeper = callbacks.ModelCheckpoint(tmp_path / "kept", monitor="val_loss", save_top_k=2)
    stopper = callbacks.EarlyStopping("val_loss", patience=patience, min_delta=min_delta)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=60,
        logger=[loggers.CSVLogger(tmp_path / "csv"), loggers.TensorBoardLogger(tmp_path / "tb")],
        callbacks=[keeper, stopper, callbacks.LearningRateMonitor()],
        log_every_n_steps=3,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    trainer.fit(model, loader(), loader())
    trainer.test(model, loader(), verbose=False)

    assert stopper.stopped_epoch > 0
    # Lightning's logs number the steps from 0, and its counter and file names from 1.
    best = sorted(keeper.best_k_models, key=keeper.best_k_models.get)
    expected = trainer.global_step - 1, [int(re.search(r"step=(\d+)", x)[1]) - 1 for x in best]
    for folder in ("csv", "tb"):
        assert list(outcomes(tmp_path / folder, "val_loss", patience, min_delta)) == [expected] * 2


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_replay_finds_the_stop_and_the_best_of_a_transformers_run(tmp_path, strategy):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(1)
    config = transformers.BertConfig(
        vocab_size=30,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )

    def samples():
        return [{"input_ids": torch.randint(30, (4,)), "labels": n % 2} for n in range(16)]

    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        eval_strategy=strategy,
        save_strategy=strategy,
        eval_steps=3,
        save_steps=3,
        logging_steps=2,
        max_steps=200,
        learning_rate=0.03,
        per_device_train_batch_size=4,
        eval_on_start=True,
        load_best_model_at_end=True,
        report_to="tensorboard",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        train_dataset=samples(),
        eval_dataset=samples(),
        callbacks=[transformers.EarlyStoppingCallback(3)],
    )
    trainer.train()
    trainer.evaluate()  # of the best weights, and logged at the last step
    trainer.save_state()

    state = trainer.state
    assert state.global_step < 200
    last_score = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry][-2]
    for path, name in ((tmp_path, "eval_loss"), (tmp_path / "runs", "eval/loss")):
        for stop, top in outcomes(path, name, patience=3):
            assert (stop, top[0]) == (state.global_step, state.best_global_step)
        steps, values = history.read(path).curve(name)
        assert steps[0] > 0
        assert values[-1] == pytest.approx(last_score)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_epochs": 3}, [3, 7, 11]),
        ({"max_steps": 10}, [3, 7]),
        ({"max_epochs": 2, "val_check_interval": 2}, [1, 3, 5, 7]),
    ],
)
def test_a_validation_after_lightnings_training_is_no_score(tmp_path, options, steps):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.weight * 1)
            return loss

        def validation_step(self, batch):
            self.log_dict({"val_loss": batch.mean(), "val_error": batch.mean()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model, loggers = Model(), lightning.loggers
    model.weight = torch.nn.Parameter(torch.ones(()))
    both = [loggers.CSVLogger(tmp_path / "csv"), loggers.TensorBoardLogger(tmp_path / "tb")]
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "log_every_n_steps": 3}
    trainer = lightning.Trainer(accelerator="cpu", logger=both, **quiet, **options)
    trainer.fit(model, DataLoader(range(4)), DataLoader([1.0]))
    before = list(history.read(tmp_path / "csv").curve("val_loss")[0])
    trainer.validate(model, DataLoader([0.0]), verbose=False)
    for name in ("csv", "tb"):
        recording = history.read(tmp_path / name)
        for metric in ("val_loss", "val_error"):
            assert list(map(list, recording.curve(metric))) == [before, [1] * len(steps)]
        assert before == steps
        assert "after training" in str(recording.notes)
