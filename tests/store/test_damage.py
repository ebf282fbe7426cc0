"""A damaged file is named and never used. What can be made again is, and nothing else is lost."""

import json
import random
import shutil
import stat

import pytest

import turnmill
from tests.building import build as build_once
from tests.building import chat, snapshot, write_messages
from turnmill.core.errors import Damaged, TurnmillError
from turnmill.dataset.blocks import load_block
from turnmill.dataset.checksums import PAGE_BYTES
from turnmill.dataset.folder import Store


def build(folder, **settings):
    return build_once([{"path": folder / "logs", "name": "logs"}], folder / "out", **settings)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 2
    path.write_bytes(data)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    chats = [chat("Dose?", "5 mg"), chat("Dose?", "5 mg"), chat("alone"), chat("Hi", "Hello")]
    write_messages(folder / "logs/a.jsonl", chats)
    build(folder)
    (folder / "logs/a.jsonl").unlink()  # so the output is the only copy
    write_messages(folder / "logs/b.jsonl", [chat("More?", "Yes")])
    build(folder)
    return folder


@pytest.fixture
def out(built, tmp_path):
    return shutil.copytree(built / "out", tmp_path / "out")


@pytest.fixture
def rerun(built, out):
    return lambda **settings: build_once([{"path": built / "logs", "name": "logs"}], out, **settings)


@pytest.mark.parametrize("kind", ["conversations", "outcomes"])
def test_a_changed_byte_is_never_served_or_cached(out, tmp_path, kind):
    path = out / getattr(Store(str(out)).catalog().blocks[0], kind).path
    place = max(path.read_bytes().find(b"5 mg"), 20)
    flip(path, place)
    with pytest.raises(Damaged, match=f"{path.name} has changed"):
        turnmill.open_dataset(out, cache=tmp_path / "cache")
    flip(path, place)
    assert (
        turnmill.open_dataset(out, cache=tmp_path / "cache").episodes([0])["continuation"][0].as_py()
        == "5 mg"
    )


def test_a_damaged_cache_is_made_again(out, tmp_path):
    turnmill.open_dataset(out, cache=tmp_path / "cache")
    (path,) = tmp_path.glob("cache/*/*.arrow")
    flip(path, path.read_bytes().index(b"5 mg"))
    assert (
        turnmill.open_dataset(out, cache=tmp_path / "cache").episodes([0])["continuation"][0].as_py()
        == "5 mg"
    )


def test_compaction_gives_damage_no_fresh_checksum(out, tmp_path, tune):
    tune(SMALL_FILES=2)
    path = out / Store(str(out)).catalog().blocks[0].conversations.path
    flip(path, path.read_bytes().index(b"5 mg"))
    write_messages(tmp_path / "logs/c.jsonl", [chat("New?", "Yes")])
    with pytest.raises(Damaged, match=path.name):
        build(tmp_path)


def test_a_read_by_column_checks_the_pages_that_it_uses(tmp_path):
    rng = random.Random(0)
    write_messages(
        tmp_path / "logs/a.jsonl", [chat("Hi", rng.randbytes(PAGE_BYTES // 2).hex()) for _ in range(9)]
    )
    (record,), store = build(tmp_path).blocks, Store(str(tmp_path / "out"))
    path = tmp_path / "out" / record.conversations.path
    flip(path, 2 * PAGE_BYTES)
    assert len(load_block(store, record, ["key"])) == 9
    with pytest.raises(Damaged, match="checksum"):
        load_block(store, record, ["text"])


def test_a_changed_catalog_is_refused_but_one_laid_out_anew_is_not(out):
    content = json.loads((out / "dataset.json").read_text())
    (out / "dataset.json").write_text(json.dumps(content, sort_keys=True))
    assert Store(str(out)).catalog().episodes("train") == 3
    content["plans"][-1]["plan"]["segments"][0]["seed"] = 2
    (out / "dataset.json").write_text(json.dumps(content))
    with pytest.raises(TurnmillError, match=r"dataset\.json is damaged.*Delete it"):
        Store(str(out)).catalog()


@pytest.mark.parametrize(
    "names",
    [["dataset.json"], ["manifests", "episodes", "exposure", "report.html", "README.md", "store/reports"]],
)
def test_what_is_lost_is_made_again(out, rerun, names):
    before = snapshot(out)
    for path in (out / name for name in names):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    rerun()
    assert snapshot(out) == before


def test_lost_rejects_are_noted_and_forgotten(out, rerun, capsys):
    shutil.rmtree(out / "rejects")
    after = rerun()
    assert "rejects are lost" in capsys.readouterr().err
    assert (after.rejects, after.counts["short"]) == ((), 1)


@pytest.mark.parametrize("overwrite", [False, True])
def test_with_no_catalog_to_recover_nothing_is_deleted(out, rerun, overwrite):
    (out / "dataset.json").unlink()
    (out / "store/dataset.json").unlink()
    before = snapshot(out)
    with pytest.raises(TurnmillError, match="only copy"):
        rerun(overwrite=overwrite)
    assert snapshot(out) == before


def test_a_replaced_file_keeps_its_mode(out, rerun):
    paths = [out / name for name in ("dataset.json", "report.html", "exposure/summary.json")]
    for path in paths:
        path.chmod(0o600)
    before = [path.read_bytes() for path in paths]
    rerun(batches={"size": 2})
    assert all(path.read_bytes() not in before for path in paths)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}
