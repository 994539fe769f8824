import json

import pytest
import torch
import transformers

import functrain as ft
from functrain import errors, policies, schedules
from functrain.integrations.transformers import PolicyCallback
from tests.integrations.hosts import (
    SCORE,
    CrashError,
    Job,
    in_transformers,
    on_disk,
    samples,
    transformers_trainer,
)

RATE = policies.follow_schedule(lambda step: (step + 1) / 64)
LOG = policies.log_metrics(ft.every(steps=1))
LOSS = ft.Monitor("eval_loss", mode="min")


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def language_model(folder, steps, **options):
    """A real model, with dropout, tied weights, shuffling, and two parameter groups."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (14, 8))]
    for sample in data[10:]:  # labels that training never has, so that an early score is the best
        sample["labels"] = sample["labels"] + 8
    policy = ft.chain(
        policies.follow_schedule(schedules.warmup_cosine(peak=0.1, warmup_steps=2, total_steps=9)),
        policies.evaluate(ft.every(steps=2)),
        policies.keep_top_k(LOSS),
        policies.keep_latest(ft.every(steps=4)),
        policies.stop_after(steps=steps),
        policies.restore_best(LOSS),
        LOG,
    )
    job = Job()
    callback = PolicyCallback(policy, folder, **job.options)
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
        **options,
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data[:10], eval_dataset=data[10:], callbacks=[callback]
    )
    return trainer, callback, job.recorder


def test_from_pretrained_opens_the_best_checkpoint_and_the_model_ends_as_that(tmp_path):
    trainer, callback, recorder = language_model(tmp_path, 9)
    trainer.train()
    best = transformers.AutoModelForCausalLM.from_pretrained(callback.best_checkpoint())
    assert callback.state.best["eval_loss"].step < 9
    torch.testing.assert_close(best.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    losses = [value for _, value in recorder.curve("train/loss")]
    assert losses == pytest.approx(logged(trainer, "loss"))


@pytest.mark.parametrize("step", [2, 6])
def test_resume_from_checkpoint_true_gives_the_losses_of_an_unbroken_run(step, tmp_path):
    trainer, _, whole = language_model(tmp_path / "whole", 9)
    trainer.train()
    language_model(tmp_path / "parts", step)[0].train()
    trainer, callback, resumed = language_model(
        tmp_path / "parts", 9, restore_callback_states_from_checkpoint=True
    )
    trainer.train(resume_from_checkpoint=True)
    assert callback in trainer.callback_handler.callbacks
    assert resumed.curve("train/loss") == whole.curve("train/loss")[step:]
    assert [path.name for path in (tmp_path / "parts").glob("checkpoint-*")] == ["checkpoint-9"]


def test_a_model_whose_weights_are_renamed_on_saving_is_resumed_and_restored_whole(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=16, num_hidden_layers=1, num_attention_heads=2, num_local_experts=2, **sizes
    )
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "start")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 8))]

    def weights(path):
        return transformers.AutoModelForCausalLM.from_pretrained(path).state_dict()

    def train(folder, *others):
        policy = ft.chain(RATE, policies.keep_latest(ft.every(steps=9)), *others)
        callback = PolicyCallback(policy, tmp_path / folder, trackers=[])
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        options = {"max_steps": 4, "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(str(tmp_path / folder), **options)
        trainer = transformers.Trainer(model, arguments, None, data, data, callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.latest_checkpoint())
        assert "save_pretrained" not in vars(model)
        return model.state_dict(), callback

    first = ft.Monitor("epoch", mode="min")
    restored, callback = train(
        "whole", policies.evaluate(ft.every(steps=2)), policies.restore_best(first)
    )
    halfway, _ = train("parts", policies.stop_after(steps=2))
    torch.testing.assert_close(restored, halfway)
    torch.testing.assert_close(weights(callback.best_checkpoint()), halfway)
    torch.testing.assert_close(train("parts")[0], weights(callback.latest_checkpoint()))


def test_a_policys_evaluation_honours_ignore_keys_for_eval(tmp_path):
    callback = PolicyCallback(policies.evaluate(ft.every(steps=3)), tmp_path, trackers=[])
    job, shapes = Job(epochs=1), []
    job.model.register_forward_hook(lambda model, _, output: output | {"big": torch.ones(1, 9)})
    trainer = transformers_trainer(callback, tmp_path, job)
    trainer.compute_metrics = lambda result: shapes.append(result.predictions.shape) or {}
    trainer.train(ignore_keys_for_eval=["big"])
    assert shapes == [(1,)]


def test_the_trainers_log_has_the_applied_rate_and_not_its_schedulers(tmp_path):
    job = Job(epochs=1, host_options={"logging_steps": 1, "warmup_steps": 2})
    in_transformers(ft.chain(RATE, policies.evaluate(ft.every(steps=1))), tmp_path, job)
    assert job.rates == logged(job.trainer, "learning_rate") == [1 / 64, 2 / 64, 3 / 64]


def test_without_a_schedule_the_trainers_scheduler_sets_the_rate(tmp_path):
    job = Job(host_options={"max_steps": 4})
    state = in_transformers(LOG, tmp_path, job)
    assert job.recorder.curve("train/lr") == [(1, 1.0), (2, 0.75), (3, 0.5), (4, 0.25)]
    assert (state.epoch, state.batch) == (1, 1)


@pytest.mark.parametrize("schedule", [{"eval_strategy": "epoch"}, {"eval_strategy": "steps"}])
def test_the_trainers_own_evaluations_are_scored(schedule, tmp_path):
    policy = ft.chain(
        policies.keep_top_k(SCORE),
        policies.early_stop(SCORE, patience=2),
        policies.keep_latest(ft.every(epochs=1)),
    )
    scores, options = {3: 0.25, 6: 0.5, 9: 0.375, 12: 0.5}, {**schedule, "eval_steps": 3}
    with pytest.raises(CrashError):
        in_transformers(policy, tmp_path, Job(scores, crash_after=10, host_options=options))
    state = in_transformers(policy, tmp_path, Job(scores, host_options=options))
    assert (state.stopped.reason, state.step, state.evaluations) == ("early_stop", 12, 4)
    assert (state.best[SCORE.name].value, state.best[SCORE.name].step) == (0.5, 6)


def test_a_policy_that_evaluates_scores_none_of_the_trainers_evaluations(tmp_path):
    job = Job(epochs=2, host_options={"eval_strategy": "steps", "eval_steps": 1})
    assert in_transformers(policies.evaluate(ft.every(steps=4)), tmp_path, job).evaluations == 2


def test_several_evaluation_sets_make_one_evaluation(tmp_path):
    monitor = ft.Monitor("eval_b_score", mode="max")
    callback = PolicyCallback(policies.keep_top_k(monitor), tmp_path, trackers=[])
    job = Job({3: 0.5}, epochs=1, host_options={"eval_strategy": "epoch"})
    trainer = transformers_trainer(callback, tmp_path, job)
    trainer.eval_dataset = {"a": trainer.eval_dataset, "b": trainer.eval_dataset}
    trainer.train()
    assert callback.state.evaluations == 1
    assert callback.state.best["eval_b_score"].metrics["eval_a_score"] == 0.5


def test_the_trainers_own_checkpoints_have_the_state_and_leave_ours_alone(tmp_path):
    policy = ft.chain(RATE, policies.keep_milestones(ft.every(steps=2)))
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    with pytest.raises(CrashError):
        in_transformers(policy, tmp_path, Job(crash_after=5, host_options=options))
    assert not (tmp_path / "checkpoint-4").is_symlink()
    saved = json.loads((tmp_path / "checkpoint-5/trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["functrain"]["state"]["step"] == 5

    job = Job(epochs=2, resume=str(tmp_path / "checkpoint-5"), host_options=options)
    in_transformers(policy, tmp_path, job)
    assert job.rates == [6 / 64]
    assert on_disk(tmp_path) == ["step-00000002", "step-00000004", "step-00000006"]
    assert job.embedding.latest_checkpoint().endswith("step-00000006")


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_the_trainer_does_not_save_a_diverged_model_either(strategy, tmp_path):
    options = {"save_strategy": strategy, "save_steps": 3}
    job = Job(nan_loss_at=6, options={"sync_every": 10}, host_options=options)
    in_transformers(policies.stop_on_nonfinite(), tmp_path, job)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


def test_data_with_no_length_ends_an_epoch_when_it_runs_out(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples(4))

    callback = PolicyCallback(RATE, tmp_path, trackers=[])
    trainer = transformers_trainer(callback, tmp_path, Job(host_options={"max_steps": 5}))
    trainer.train_dataset = Stream()
    trainer.train()
    assert (callback.state.step, callback.state.epoch, callback.state.batch) == (5, 2, 1)


def test_the_trainer_is_as_it_was_afterwards(tmp_path):
    for job in (Job(epochs=1), Job(crash_after=1)):
        callback = PolicyCallback(RATE, tmp_path, fresh=True, trackers=[])
        trainer = transformers_trainer(callback, tmp_path, job)
        own = trainer.training_step = trainer.training_step
        try:
            trainer.train()
        except CrashError:
            assert callback.state.stopped.reason == "failed"
        assert vars(trainer)["training_step"] is own
        assert not {"_run_epoch", "_evaluate", "_save_checkpoint"} & vars(trainer).keys()


def test_a_checkpoint_with_no_state_inside_is_refused(tmp_path):
    job = Job(epochs=1, host_options={"save_strategy": "epoch"})
    transformers_trainer(transformers.TrainerCallback(), tmp_path, job).train()
    with pytest.raises(errors.CheckpointError, match="would start at step 0"):
        in_transformers(RATE, tmp_path / "run", Job(resume=str(tmp_path / "checkpoint-3")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_best_model_at_end": True}, "policies.restore_best"),
        ({"callbacks": [PolicyCallback(RATE, "other")]}, "one PolicyCallback"),
    ],
)
def test_a_trainer_that_cannot_obey_is_refused(options, message, tmp_path):
    with pytest.raises(errors.ConfigError, match=message):
        in_transformers(RATE, tmp_path, Job(host_options=options))


def test_an_evaluation_needs_a_dataset(tmp_path):
    trainer = transformers_trainer(PolicyCallback(policies.check_monitors(), "run"), "run", Job())
    trainer.eval_dataset = None
    with pytest.raises(errors.EffectError, match="no eval_dataset"):
        trainer.train()


@pytest.mark.parametrize("fresh", [False, True])
def test_auto_find_batch_size_goes_on_from_the_newest_checkpoint(fresh, tmp_path):
    """Memory runs out in the fifth update, and the newest checkpoint is of the third."""
    job = Job(host_options={"auto_find_batch_size": True, "per_device_train_batch_size": 2})
    job.options |= {"fresh": fresh, "accept": ["data"]}

    def run_out(model, arguments, batch):
        if model.updates == 4 and len(batch["x"]) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    job.model.register_forward_pre_hook(run_out, with_kwargs=True)
    policy = ft.chain(RATE, policies.keep_latest(ft.every(steps=3)), policies.stop_after(steps=5))
    state = in_transformers(policy, tmp_path / "run", job)
    assert [round(rate * 64) for rate in job.rates] == [1, 2, 3, 4, 4, 5]
    assert state.step == job.model.updates == 5
    assert len(list(tmp_path.glob("run*/checkpoints"))) == 1
    assert job.trainer.state.train_batch_size == 1
