"""Listing a bucket again and again, in two requests a time however many objects it holds."""

from bisect import bisect_right
from operator import attrgetter

from turnmill.core import tuning
from turnmill.storage.files import FileInfo, Files, is_remote

# Several writers land shards at once, so a new name may sort a little before the last.
_RECENT = 100
_PATH = attrgetter("path")


class PolledFiles(Files):
    """For finding shards. A large folder in a bucket is listed whole only the first time.

    After that a listing covers the end, where names that start with a time appear, and one page of the rest,
    each page in turn. The other objects are given as they were last seen.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._folders: dict[tuple[str, bool], _Folder] = {}

    def stat(self, path: str) -> FileInfo | None:
        return self._files.stat(path)

    def walk(self, folder: str, recursive: bool = True) -> list[FileInfo]:
        known = self._folders.get((folder, recursive))
        if not is_remote(folder):
            return self._files.walk(folder, recursive)
        if known and len(known.objects) > tuning.LISTED_AT_ONCE:
            known.refresh()
        else:
            known = self._folders[folder, recursive] = _Folder(self._files, folder, recursive)
        return list(known.objects)

    def forget(self) -> None:
        """Have the next listing be a whole one."""
        self._folders.clear()


class _Folder:
    def __init__(self, files: Files, path: str, recursive: bool) -> None:
        self._files, self._path, self._recursive = files, path, recursive
        self.objects = files.walk(path, recursive)
        self._next_page_after = ""

    def refresh(self) -> None:
        recent = after = self.objects[-min(_RECENT, len(self.objects))].path
        while after := self._list_page(after):
            pass
        last = self._list_page(self._next_page_after)
        self._next_page_after = last if last < recent else ""

    def _list_page(self, after: str) -> str:
        """Bring one page up to date. Returns its last path, or nothing if the folder ends there."""
        page, last = self._files.list_page(self._path, self._recursive, after)
        stop = bisect_right(self.objects, last, key=_PATH) if last else None
        self.objects[bisect_right(self.objects, after, key=_PATH) : stop] = page
        return last
