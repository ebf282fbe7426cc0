import fcntl
import gc
import hashlib
import json
import pickle
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
from typer.testing import CliRunner

from tests.training.samples import build_sample, manifest_steps, read_table, records, write_records
from turnmill import TurnmillError, open_dataset
from turnmill.dataset import reader_files
from turnmill.pipelines.cli import app


def ids(table):
    return table["episode_id"].to_pylist()


def append(folder, seed, **settings):
    write_records(folder / f"logs/{seed}.jsonl", records(4, seed))
    return build_sample(folder, **settings)


def cached(cache):
    return {path: path.stat().st_ino for path in cache.glob("*/*.arrow")}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    settings = {"split": {"validation": 0.3}, "exposure": {"evaluation_batches": 2}}
    return build_sample(folder, batches={"size": 6, "epochs": 2}, **settings)


@pytest.mark.parametrize(
    ("format", "windows"),
    [
        ("text", False),
        ("chat", True),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("text", True), ("chat", False))),
    ],
)
def test_the_reader_the_command_and_parquet_agree(tmp_path, tokenizer, tune, format, windows):
    limits = {"max_context_turns": 3, "tokenizer": tokenizer, "max_tokens": 300} if windows else {}
    settings = {"episodes": {"format": format, **limits}, "split": {"validation": 0.2}}
    output = build_sample(tmp_path, 12, **settings)
    if windows:
        tune(CACHE_FILE_BYTES=1)  # a file for each block
    data, manifest = open_dataset(output), read_table(output, "manifests")
    expected = (
        read_table(output).take(manifest["episode_id"]).append_column("is_padding", manifest["is_padding"])
    )

    assert pa.concat_tables(data.batches()) == expected
    assert pa.concat_tables(map(data.batch, range(data.total_steps))) == expected
    validation = read_table(output, "episodes/validation")
    assert data.episodes(range(len(validation)), "validation") == validation
    step = data.total_steps - 1
    printed = CliRunner().invoke(app, ["batch", str(output), "--step", str(step), "--json"]).stdout
    assert [*map(json.loads, printed.splitlines())] == expected.slice(4 * step, 4).to_pylist()
    assert CliRunner().invoke(app, ["batch", str(output), "--step", "0"]).exit_code == 0


def test_any_order_of_calls_gives_the_planned_batches(output, tune):
    tune(READ_ROWS_AT_ONCE=20)
    data, planned = open_dataset(output), manifest_steps(output)
    for step in [*range(len(planned)), 5, 4, 5, 6, 0, len(planned) - 1]:
        assert ids(data.batch(step)) == planned[step]
    for step in range(len(planned)):
        assert [each for rank in range(3) for each in ids(data.batch(step, rank, 3))] == planned[step]
    assert [*map(ids, data.batches(3, 11, rank=1, world_size=2))] == [each[3:] for each in planned[3:11]]
    assert not [*data.batches(len(planned))]


def test_a_resume_on_another_world_size_goes_on_with_the_same_batches(output):
    batches = open_dataset(output).batches(rank=1, world_size=2)
    for _ in range(5):
        next(batches)
    data = open_dataset(output, state=json.loads(json.dumps(batches.state())))
    ranks = zip(*(data.batches(rank=rank, world_size=3) for rank in range(3)), strict=True)
    assert [ids(pa.concat_tables(tables)) for tables in ranks] == manifest_steps(output)[5:]


def test_validation_is_a_fixed_spread_sample_or_everything(output):
    data = open_dataset(output)
    total = data.count("validation")
    sample = ids(pa.concat_tables(data.validation_batches()))
    assert len(set(sample)) == len(sample) == 12 < total
    assert sample[-1] > 0.8 * total
    ranks = [[*data.validation_batches(rank=rank, world_size=2, everything=True)] for rank in range(2)]
    assert {len(table) for tables in ranks for table in tables} == {3}
    rows = pa.concat_tables(table for step in zip(*ranks, strict=True) for table in step).to_pylist()
    assert [row["episode_id"] for row in rows if not row["is_padding"]] == list(range(total))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.batch(data.total_steps), "out of range"),
        (lambda data: data.batch(-1), "out of range"),
        (lambda data: data.batch(0, 0, 4), "does not divide"),
        (lambda data: data.batches(rank=2, world_size=2), "not in a world"),
        (lambda data: data.batches(10**6), "no steps from"),
        (lambda data: data.episodes([-1]), "whole numbers from 0"),
        (lambda data: data.episodes([0], "test"), "no episodes in a split"),
        (lambda data: data.resumed({"step": 1}), "not a reader's state"),
        (lambda data: data.resumed({"plan": data.plan_id, "step": 10**6}), "out of range"),
    ],
)
def test_wrong_calls_are_explained(output, call, message):
    with pytest.raises(TurnmillError, match=message):
        call(open_dataset(output))


def test_a_state_pins_its_plan(tmp_path):
    output = build_sample(tmp_path)
    planned, state = manifest_steps(output), open_dataset(output).state(5)
    append(tmp_path, 1, from_step=5)
    assert [*map(ids, open_dataset(output, state=state).batches())] == planned[5:]

    continued = open_dataset(output).plan_id
    moved = open_dataset(output, state=state, plan=continued)
    assert [*map(ids, moved.batches())] == manifest_steps(output)[5:] != planned[5:]
    with pytest.raises(TurnmillError, match="differs from the saved plan"):
        open_dataset(output, state=state | {"step": 6}, plan=continued)

    build_sample(tmp_path, overwrite=True)
    with pytest.raises(TurnmillError, match="overwritten since"):
        open_dataset(output, state=state)


@pytest.mark.slow
def test_an_open_reader_outlasts_appends_compaction_and_overwriting(tmp_path, tune, cache):
    tune(SMALL_FILES=2)
    output = build_sample(tmp_path, split={"validation": 0.3})
    data, train, validation = (
        open_dataset(output),
        read_table(output),
        read_table(output, "episodes/validation"),
    )
    stored, planned = set((output / "store/blocks").iterdir()), manifest_steps(output)
    append(tmp_path, 1, split={"validation": 0.3})
    assert not all(path.exists() for path in stored)
    build_sample(tmp_path, overwrite=True, episodes={"format": "chat"})
    open_dataset(output)

    for reader in (data, pickle.loads(pickle.dumps(data))):
        assert [*map(ids, reader.batches())] == planned
        assert reader.episodes(range(len(train))) == train
        assert reader.episodes(range(len(validation)), "validation") == validation
    del data, reader
    gc.collect()
    open_dataset(output)
    assert len(cached(cache)) == 1


@pytest.mark.slow
def test_a_commit_while_the_cache_is_filled_does_no_harm(tmp_path, monkeypatch):
    output, load = build_sample(tmp_path), reader_files.load_block

    def overwritten_first(*arguments):
        monkeypatch.setattr(reader_files, "load_block", load)
        build_sample(tmp_path, overwrite=True, episodes={"max_context_turns": 1})
        return load(*arguments)

    monkeypatch.setattr(reader_files, "load_block", overwritten_first)
    data = open_dataset(output)
    assert data.episodes(range(data.count())) == read_table(output)


@pytest.mark.slow
def test_an_append_reuses_the_cache_and_other_datasets_make_room(tmp_path, tune, cache, output):
    tune(CACHE_FILE_BYTES=1)
    open_dataset(build_sample(tmp_path))
    before = cached(cache)
    data = open_dataset(append(tmp_path, 1))
    after = cached(cache)
    assert before.items() < after.items()

    tune(OTHER_CACHES_BYTES=0)
    open_dataset(output)
    assert after.items() < cached(cache).items()
    del data
    gc.collect()
    open_dataset(output)
    assert not after.keys() & cached(cache).keys()


def test_the_cache_is_mapped_and_not_read(output):
    open_dataset(output)
    gc.collect()
    before = pa.total_allocated_bytes()
    data = open_dataset(output)
    assert pa.total_allocated_bytes() - before < data.episodes(range(data.count()))["continuation"].nbytes


def test_no_rank_waits_while_another_checks_the_cache(output, cache, monkeypatch):
    file_digest, checked = hashlib.file_digest, []

    def digest_beside_another_rank(file, digest):
        with next(cache.glob("*/lock")).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        checked.append(file.name)
        return file_digest(file, digest)

    monkeypatch.setattr(hashlib, "file_digest", digest_beside_another_rank)
    for _ in ("fills the cache", "finds it"):
        open_dataset(output)
    assert sorted(checked) == sorted(2 * [*map(str, cached(cache))])


@pytest.mark.slow
def test_ranks_may_open_at_once(output, cache):
    code = (
        "import sys, turnmill; data = turnmill.open_dataset(sys.argv[1]); "
        "print(data.batch(2, int(sys.argv[2]), 3)['episode_id'].to_pylist()); "
        "assert 'apache_beam' not in sys.modules"
    )
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, output, str(rank)], stdout=subprocess.PIPE)
        for rank in range(3)
    ]
    assert [each for rank in ranks for each in json.loads(rank.communicate()[0])] == manifest_steps(output)[2]
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert len([*cache.glob("*/*.arrow")]) == 2  # a file for each split


def test_missing_files_and_an_unusable_cache_are_explained(tmp_path, output):
    with pytest.raises(TurnmillError, match="not a finished Turnmill dataset"):
        open_dataset(tmp_path)
    with pytest.raises(TurnmillError, match="TURNMILL_CACHE"):
        open_dataset(output, cache=output / "dataset.json")
    copy = shutil.copytree(output, tmp_path / "copy", ignore=shutil.ignore_patterns("blocks"))
    with pytest.raises(TurnmillError, match="turnmill verify"):
        open_dataset(copy)


def test_a_few_episodes_have_every_form_that_a_template_may_refuse(tmp_path):
    user, answer = {"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}
    odd = {
        "assistant first": [answer, user, answer],
        "late system prompt": [
            user,
            answer | {"weight": 0},
            {"role": "system", "content": "Be brief."},
            user,
            answer,
        ],
        "only reasoning": [user, answer | {"content": "", "reasoning_content": "Hm."}],
        "inline reasoning": [user, answer | {"content": "<think>Hm.</think>Yes."}],
        "result": [user, answer | {"weight": 0}, {"role": "tool", "content": "42"}, user, answer],
    }
    listed = [*records(100, tools=False), *({"id": name, "messages": each} for name, each in odd.items())]
    write_records(tmp_path / "logs/0.jsonl", listed)
    write_records(tmp_path / "notes.jsonl", [{"text": "Tea is a drink."}])
    data = open_dataset(build_sample(tmp_path, episodes={"format": "chat"}))
    varied = [*data.varied_episodes()]
    assert {each["conversation_id"] for each in varied} > set(odd)
    assert "experience" in {each["kind"] for each in varied}
    assert len(varied) < data.count() / 10
