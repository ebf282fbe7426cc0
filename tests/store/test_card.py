"""A commit changes the card's list of files and its figures, and no other byte."""

import pytest
import yaml

from turnmill.commit.card import dataset_card
from turnmill.dataset.catalog import BlockRecord, Catalog, SourceCounts, StoredFile

END = b"<!-- turnmill: end. Text outside these marks is kept. -->"


def card(episodes, existing=b""):
    file, counts = StoredFile(f"{episodes}.parquet", 0, ""), SourceCounts("s", {"kept": episodes}, 0, 0, 0)
    block = BlockRecord("train", 1, 0, False, file, (counts,), episodes=file)
    return dataset_card(Catalog(2, blocks=(block,)), existing)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"configs:", b"# mine\nversion: 1.10\nlanguage: [no,  'en']\nconfigs:"),
        lambda text: text.replace(
            b"\n---\n", b"\n# mine\n- config_name: mine\n  data_dir: x\nid: 007\n---\n"
        ),
        lambda text: text.replace(END, b"") + b"My notes.\n| train | 5 |\n",
        lambda text: text.replace(END, b"Between the marks.\n" + END),
        lambda text: text.replace(b"configs:", b"by: Ren\xe9\nconfigs:") + b"caf\xe9",
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    ],
)
def test_edits_stay_as_written(edit):
    assert card(2000, edit(card(1))) == edit(card(2000))


@pytest.mark.parametrize(
    "front",
    [
        "",
        "license: mit\n",
        "{license: mit}\n",
        "configs:\n",
        "configs: []\n",
        "configs:\n  - config_name: mine\n",
        "configs: [{config_name: default}]\n",
        "configs:\n  - config_name: default\n    data_files: '*.csv'\n    sep: x\n",
    ],
)
def test_any_front_matter_gets_the_files(front):
    _, written, body = card(1, f"---\n{front}---\nMine".encode()).decode().split("---\n", 2)
    before, after = yaml.safe_load(front) or {}, yaml.safe_load(written)
    assert after["configs"][0]["data_files"] == [{"split": "train", "path": ["1.parquet"]}]
    assert after.get("license") == before.get("license")
    assert ("mine" in written, "sep" in written) == ("mine" in front, "sep" in front)
    assert body.startswith("Mine\n")


def test_front_matter_with_a_slip_is_left_for_its_owner():
    broken = card(1).replace(b"configs:", b"tags: [a\nconfigs:")
    assert card(2, broken) == broken.replace(b"| train | 1 |", b"| train | 2 |")
