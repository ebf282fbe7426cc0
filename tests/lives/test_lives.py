import pytest

from tests.lives.life import live
from tests.training.samples import save_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_random_life_keeps_every_rule(tmp_path, seed, tokenizer):
    live(tmp_path, seed, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1022, 1029])
def test_a_capped_episode_takes_the_place_of_one_that_equals_a_bad_reply(tmp_path, seed, tokenizer):
    live(tmp_path, seed, tokenizer, operations=4)
