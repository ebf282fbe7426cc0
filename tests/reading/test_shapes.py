import pytest

from tests.reading.shapes import SHAPES, UNCLEAR
from tests.reading.support import Read, blocks_of, read, refusal, source_of, suggested, write
from turnmill.commit.preview import preview_source
from turnmill.config import Config, Source
from turnmill.storage.files import Files


@pytest.mark.parametrize("name", SHAPES)
def test_shape_is_read(tmp_path, name):
    file, content, script, settings = SHAPES[name]
    found = read(write(tmp_path, file, content), **settings)
    assert (found.script, found.rejects) == (script, [])


@pytest.mark.parametrize("name", SHAPES)
def test_config_that_preview_offers_reads_the_same(tmp_path, name):
    file, content, _, settings = SHAPES[name]
    source = source_of(write(tmp_path, file, content), **settings)
    offered = preview_source(source, Config(sources=(source,), output="out"), Files()).source
    saved = Source.parse(offered.model_dump(mode="json", exclude_defaults=True))
    assert saved.layout != "auto" or saved.preset or saved.readings
    assert Read.of(blocks_of(saved)) == Read.of(blocks_of(source))


@pytest.mark.parametrize("name", UNCLEAR)
def test_unclear_shape_names_the_choices_and_the_setting(tmp_path, name):
    file, content, words = UNCLEAR[name]
    message = refusal(write(tmp_path, file, content))
    assert [word for word in words.split() if word not in message] == []


@pytest.mark.parametrize("name", UNCLEAR)
def test_each_setting_that_a_message_suggests_works(tmp_path, name):
    file, content, _ = UNCLEAR[name]
    path = write(tmp_path, file, content)
    for settings in suggested(refusal(path)):
        found = read(path, **settings)
        assert (bool(found.turns), found.rejects) == (True, []), settings
