"""`turnmill verify`."""

from turnmill.commit.verify import find_damage, has_pending_run, unscreened_leaks
from turnmill.core.errors import TurnmillError
from turnmill.core.terminal import say
from turnmill.dataset.folder import Store
from turnmill.pipelines.commands.arguments import Dataset
from turnmill.storage.files import absolute


def verify(dataset: Dataset) -> None:
    """Check that a dataset is whole.

    It names damaged files, counts that do not add up, duplicates, leaks and wrong manifests.
    """
    store = Store(absolute(dataset))
    catalog = store.catalog()
    if problems := find_damage(store, catalog):
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise TurnmillError(f"{store.root} is damaged:{listed}")
    leaks = " and no leak."
    if count := unscreened_leaks(store, catalog):
        leaks = (
            f". But {count:,} validation conversations are nearly the same as training ones, since the "
            "version that built the dataset did not check for that. The next run that adds data drops them."
        )
    say(
        f"{store.root} is whole: {catalog.episodes('train'):,} training and "
        f"{catalog.episodes('validation'):,} validation episodes, with no duplicate{leaks}"
    )
    if has_pending_run(store):
        say("A run is under way or was stopped. If it was stopped, the next run finishes its work.")
