import json
import shutil

import pytest

import turnmill
from tests.building import build, random_conversations, write_messages
from turnmill.commit.verify import find_damage
from turnmill.dataset import reader_files
from turnmill.dataset.folder import Store


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    build(
        [write_messages(folder / "a.jsonl", random_conversations(0, 200))],
        folder / "out",
        split={"validation": 0.3},
        steps=[{"drop": {"matches": "^a b$"}}],
    )
    return folder / "out"


@pytest.fixture
def out(built, tmp_path):
    return shutil.copytree(built, tmp_path / "out")


def damage(out):
    return "\n".join(find_damage(Store(str(out)), Store(str(out)).catalog()))


def edit_catalog(out, edit):
    catalog = json.loads((out / "dataset.json").read_text())
    edit(catalog)
    del catalog["checksum"]
    (out / "dataset.json").write_text(json.dumps(catalog))


def test_a_copy_is_whole(out):
    assert damage(out) == ""


@pytest.mark.parametrize(
    "folder", ["episodes/train", "episodes/validation", "manifests", "rejects", "store/blocks"]
)
def test_a_changed_cut_or_missing_file_is_named(out, folder):
    path = next((out / folder).iterdir())
    data = path.read_bytes()
    path.write_bytes(data[:50] + bytes([data[50] ^ 1]) + data[51:])
    assert damage(out).startswith(f"{folder}/{path.name} has changed: its checksum is wrong.")
    path.write_bytes(data[:-1])
    assert f"{path.name} has {len(data) - 1:,} bytes" in damage(out)
    path.unlink()
    assert damage(out).startswith(f"{folder}/{path.name} is missing.")


def test_a_stray_file_and_a_stale_summary_are_named(out):
    (out / "episodes/train/extra.parquet").touch()
    (out / "exposure/summary.json").write_text("{}")
    assert "episodes/train/extra.parquet is not part" in damage(out)
    assert "exposure/summary.json is missing or out of date" in damage(out)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda catalog: catalog["counts"].update(train=1), "counts 1 train"),
        (
            lambda catalog: catalog["plans"][0]["plan"]["segments"][0].update(seed=9),
            "does not match the plan",
        ),
        (lambda catalog: catalog["blocks"][0].update(fates=None), "repeat earlier ones"),
        (lambda catalog: catalog["blocks"][1].update(fates=None), "leak from training"),
    ],
)
def test_broken_rules_are_named(out, edit, words, tune):
    tune(VERIFIED_TURNS_AT_ONCE=100)
    edit_catalog(out, edit)
    assert words in damage(out)


def test_it_fails_where_the_reader_does(out, tmp_path, monkeypatch):
    monkeypatch.setattr(reader_files, "READ_COLUMNS", ("source",))
    with pytest.raises(KeyError):
        turnmill.open_dataset(out, cache=tmp_path / "cache")
    assert "open_dataset cannot read the train episodes from id 0 on" in damage(out)


def test_a_commit_made_meanwhile_is_no_damage(logs, tmp_path):
    out, settings = tmp_path / "grown", {"split": {"validation": 0.3}}
    write_messages(logs / "0.jsonl", random_conversations(0, 50))
    before = build([logs], out, **settings)
    write_messages(logs / "1.jsonl", random_conversations(1, 50))
    after = build([logs], out, **settings)
    assert set(before.files()) - set(after.files())
    assert find_damage(Store(str(out)), before) == []

    (out / before.blocks[0].conversations.path).unlink()
    assert "is missing" in find_damage(Store(str(out)), before)[0]
