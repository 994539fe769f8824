import json
import re
import shutil

import attrs
import pytest
import xxhash

import functrain as ft
from functrain import policies
from functrain.checkpoint import manifest as manifests
from functrain.checkpoint.catalog import Catalog
from functrain.errors import DamagedCheckpointError, FormatVersionError, RunFolderError
from tests import job
from tests.toy import Toy, steps_on_disk

EACH = ft.every(steps=1)
LOW = ft.Monitor("score", mode="min")
FILES = [
    "manifest.json",
    "model.safetensors",
    "optimizer.safetensors",
    "random.streams.safetensors",
]
HARMS = {
    "flipped": job.flip_a_byte,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture
def folder(tmp_path):
    Toy(tmp_path, policies.keep_latest(EACH, n=2)).run(2, finish=False)
    return tmp_path


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(folder, file, harm):
    HARMS[harm](folder / "checkpoints/step-00000002" / file)
    toy = Toy(folder)
    with pytest.warns(UserWarning, match=f"{file}.*set-aside"):
        assert (toy.run(0).step, toy.weight) == (1, 1)
    assert (folder / "set-aside/step-00000002").is_dir()


def test_every_changed_byte_of_a_manifest_is_noticed_or_changes_nothing(folder):
    data = (folder / "checkpoints/step-00000002/manifest.json").read_bytes()
    original, noticed = manifests.parse(data, "it"), 0
    for index in range(len(data)):
        changed = data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
        try:
            assert manifests.parse(changed, "it") == original
        except (DamagedCheckpointError, FormatVersionError):
            noticed += 1
    # The last digit of a long float may not change its value.
    assert noticed >= len(data) - len(re.findall(rb"\.\d{15,}", data))


def test_a_manifests_checksum_is_of_its_compact_json_however_it_is_laid_out(folder):
    manifest = Catalog(folder).manifest("step-00000002")
    manifest = attrs.evolve(manifest, bookmarks={'a": b': 'c": \n"checksum": "é"'})
    content = json.loads(data := manifest.to_bytes())
    for text in (data, data.replace(b"\n", b"\r\n"), json.dumps(content, indent=2).encode()):
        assert manifests.parse(text, "it") == manifest
    with pytest.raises(DamagedCheckpointError, match="does not match its own checksum"):
        manifests.parse(data.removesuffix(b"}\n") + b', "ranks": 2}', "it")
    checksum = content.pop("checksum")
    assert checksum == xxhash.xxh3_128_hexdigest(
        json.dumps(content, separators=(",", ":")).encode()
    )


def test_with_no_sound_checkpoint_every_start_raises_and_nothing_moves(folder):
    for path in folder.glob("checkpoints/*/model.safetensors"):
        job.flip_a_byte(path)
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="fit to resume from"):
            Toy(folder).run(1)
    assert steps_on_disk(folder) == [1, 2]


def test_a_run_whose_checkpoints_vanished_does_not_start_over(folder):
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(RunFolderError, match="records checkpoints"):
        Toy(folder).run(1)


def test_damaged_weights_are_not_loaded(folder):
    job.flip_a_byte(folder / "checkpoints/step-00000002/model.safetensors")
    toy = Toy(folder)
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        ft.load_weights(folder, toy.model, "latest")
    assert toy.weight == 0


def test_after_a_fallback_no_table_entry_lacks_its_file(tmp_path):
    chain = policies.evaluate(EACH), policies.keep_top_k(LOW), policies.keep_latest(EACH, n=2)
    Toy(tmp_path, *chain, scores=[1, 5, 0]).run(3, finish=False)
    job.flip_a_byte(tmp_path / "checkpoints/step-00000003/model.safetensors")
    with pytest.warns(UserWarning, match=r"set-aside|no longer has.*step-00000001"):
        state = Toy(tmp_path, *chain, scores=[0]).run(1, finish=False)
    assert sorted(state.checkpoints) == job.kept(tmp_path) == ["step-00000002", "step-00000003"]
    assert state.best["score"].checkpoint == "step-00000003"


@pytest.mark.parametrize("file", ["checkpoints/step-00000002/manifest.json", "journal.jsonl"])
def test_a_newer_format_is_refused_by_name_and_left_alone(folder, file):
    text = (folder / file).read_text()
    (folder / file).write_text(re.sub(r'"format": ?3', '"format":7', text))
    with pytest.raises(FormatVersionError, match=r"format version 7.*up to version 3"):
        Toy(folder).run(1)
    assert steps_on_disk(folder) == [1, 2]


@pytest.mark.parametrize("path", ["../../mine.txt", "{folder}/mine.txt", "a\\..\\b", "C:x"])
def test_a_manifest_cannot_name_a_path_outside_its_folder(folder, path):
    (folder / "mine.txt").write_text("mine")
    manifest = Catalog(folder).manifest("step-00000001")
    files = {**manifest.files, path.format(folder=folder): manifests.FileRecord(4, "")}
    forged = attrs.evolve(manifest, files=files).to_bytes()
    (folder / "checkpoints/step-00000001/manifest.json").write_bytes(forged)
    with pytest.warns(UserWarning, match="not one of its files|no longer has"):
        Toy(folder, policies.keep_latest(EACH)).run(2)
    assert (folder / "mine.txt").read_text() == "mine"


def test_leftovers_of_a_kill_are_cleaned_up(folder):
    staging = folder / "checkpoints/.staging-step-00000003"
    staging.mkdir()
    (staging / "model.safetensors").write_bytes(b"half")
    with (folder / "journal.jsonl").open("a") as journal:
        journal.write('{"event":"Meas')
    assert Toy(folder).run(0).step == 2
    assert not staging.exists()
    lines = (folder / "journal.jsonl").read_text().splitlines()
    assert all(line.endswith("}") and '"Meas{' not in line for line in lines)
