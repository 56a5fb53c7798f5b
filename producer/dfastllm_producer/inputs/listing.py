"""From the names that a user gives to the input's files, in the order in which they are read."""

import glob
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple, TypeAlias
from urllib.parse import unquote

from dfastllm.errors import DFastLLMError, describe
from dfastllm.extras import require_extra
from dfastllm_producer.inputs.records import unreadable

logger = logging.getLogger(__name__)

# Beside its rows' files, such a table keeps those of rows that have been deleted.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_DATASET_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_MOST_NAMED = 10
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


InputFormat: TypeAlias = Literal["jsonl", "json", "csv", "parquet", "arrow", "xlsx", "text"]

_BY_EXTENSION: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".txt": "text",
}

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_QUOTED = re.compile(r"(?:[!-$&-~]|%[0-9A-Fa-f]{2})*")
_BLOCK_BYTES = 8 * 2**20
_SILENCE_SECONDS = 120


class ListedFile(NamedTuple):
    """One file of an input.

    Attributes:
        name: Its path, its URL without any secret, or "-".
        download: Copies a remote one into a stream.
        partition: The columns that its folders' names give, as in `lang=en/`.
    """

    name: str
    download: Callable[[IO[bytes]], None] | None = None
    partition: Mapping[str, str | None] = {}


class ListingRules(NamedTuple):
    """How folders are read. A stored job keeps those that it was begun with.

    Attributes:
        notes: A pattern for the files that hold no rows, whatever their extension.
        has_whole_partitions: Folders above the input, such as `day=1/`, give columns too.
    """

    notes: str = r"(?i)(^|/)(README|LICEN[CS]E(-(MIT|APACHE))?)(\.(txt|md|rst))?$"
    has_whole_partitions: bool = False


def named_format(name: str) -> InputFormat | None:
    """Return the format that a file's extension tells."""
    return _BY_EXTENSION.get(PurePosixPath(name.lower().removesuffix(".gz")).suffix)


def is_url(name: str) -> bool:
    """Return whether a name starts as `s3://` does."""
    return bool(_URL.match(name))


def _without_secrets(text: str) -> str:
    """Return some text without the passwords and signatures of its URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


class _RemoteStore:
    """What a URL names, through fsspec. Its credentials are found as its own library finds them.

    Attributes:
        path: The URL's, within it.
    """

    def __init__(self, url: str) -> None:
        require_extra("remote")
        import fsspec

        self._url = url
        # A web server has no folders, and the ? of its URLs is no wildcard.
        self._is_web = url.lower().startswith(("http://", "https://"))
        with self._naming(url):
            self._files, path = fsspec.core.url_to_fs(
                url, **_web_options(url) if self._is_web else {}
            )
        self.path: str = path

    def name_of(self, path: str) -> str:
        """Return what messages call a file."""
        return _without_secrets(
            self._url if path == self.path else self._files.unstrip_protocol(path)
        )

    def is_folder(self, path: str) -> bool:
        """Return whether a path has files below it."""
        with self._naming(self._url):
            return not self._is_web and self._files.info(path)["type"] == "directory"

    def files_below(self, path: str) -> list[str]:
        """Return every file below a folder, relative to it."""
        with self._naming(self._url):
            found = self._files.find(path)
        return [name.removeprefix(path).lstrip("/") for name in found if not name.endswith("/")]

    def matches(self, path: str) -> dict[str, bool] | None:
        """Return whether each match of a glob is a folder, or None if it is no glob."""
        if self._is_web or not glob.has_magic(path):
            return None
        with self._naming(self._url):
            found = self._files.glob(path, detail=True)
        return {name: facts["type"] == "directory" for name, facts in found.items()}

    def has_match(self, folder: str, pattern: str) -> bool:
        """Return whether a folder is seen to hold a name. Those above the input may be closed."""
        with suppress(Exception):
            return not self._is_web and bool(self._files.glob(f"{folder}/{pattern}"))
        return False

    def read(self, path: str) -> bytes:
        """Return a small file."""
        with self._naming(self.name_of(path)):
            return bytes(self._files.cat_file(path))

    def download(self, path: str, copy: IO[bytes]) -> None:
        """Write a whole file to a stream."""
        name, size = self.name_of(path), 0
        with self._naming(name):
            # Without a block size, a web server is asked once, and need not serve ranges.
            file = self._files.open(path, block_size=0 if self._is_web else _BLOCK_BYTES)
        with file:
            while True:
                with self._naming(name):
                    block = file.read(_BLOCK_BYTES)
                if not block:
                    break
                size += copy.write(block)
            if not self._is_web and size != file.size:
                raise unreadable(f"{name} changed, or was cut short, while it was being read")

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except DFastLLMError:
            raise
        except Exception as error:  # each store's library has errors of its own
            is_missing = isinstance(error, FileNotFoundError) and not error.__cause__
            cause = "there is no such file" if is_missing else describe(error.__cause__ or error)
            raise unreadable(_without_secrets(f"cannot read {name} ({cause})")) from None


def _web_options(url: str) -> dict[str, Any]:
    """By default, aiohttp gives a download five minutes in all, and ignores proxy variables.

    It also quotes URLs anew, which breaks a signature that covers `%2F`.
    """
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return {"client_kwargs": client, "encoded": bool(_QUOTED.fullmatch(url))}


class _LocalStore:
    """The local counterpart of `_RemoteStore`."""

    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    def files_below(self, path: str) -> list[str]:
        def refuse(error: OSError) -> None:  # or an unreadable folder's rows would be left out
            raise error

        # Links are followed last, and never to a folder that has been seen or that holds this one.
        found, tops, seen = [], [Path(path)], {*Path(path).resolve().parents}
        for top in tops:
            for at, folders, names in os.walk(top, onerror=refuse):
                below = Path(at).relative_to(path)
                if not _is_hidden(below.parts):
                    if (real := Path(at).resolve()) in seen:
                        folders.clear()
                        continue
                    seen.add(real)
                    tops += filter(Path.is_symlink, (Path(at, name) for name in sorted(folders)))
                found += [(below / name).as_posix() for name in names]
        return found

    def matches(self, path: str) -> dict[str, bool] | None:
        if not glob.has_magic(path) or os.path.lexists(path):
            return None
        # The library's own ** would follow links round in circles.
        parts = _with_slashes(os.path.expanduser(path)).split("/")  # noqa: PTH111
        at = parts.index("**") if "**" in parts else None
        start = "/".join(parts[:at]) + "/" * bool(at)
        found = glob.glob(start, include_hidden=True) if start else [""]  # noqa: PTH207
        tops = map(_with_slashes, found)
        if at is None:
            return {each: self.is_folder(each) for each in tops}
        return {
            top + name: False
            for top in tops
            for name in self.files_below(top or ".")
            if _fits(name.split("/"), parts[at:])
        }

    def has_match(self, folder: str, pattern: str) -> bool:
        return any(glob.iglob(pattern, root_dir=folder))  # noqa: PTH207

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()


def list_files(
    names: Sequence[str], rules: ListingRules, *, any_extension: bool
) -> list[ListedFile]:
    """Expand folders and globs, each in natural order, and keep the order of the names."""
    files: dict[str, ListedFile] = {}
    listings = [_Listing(name, rules.notes, any_extension) for name in names]
    depth = len(os.path.commonprefix([listing.root for listing in listings]))  # noqa: RUF071
    depth = 0 if rules.has_whole_partitions else depth
    for name, listing in zip(names, listings, strict=True):
        try:
            for key, file in listing.files(depth, is_alone=len(names) == 1):
                if key in files:
                    raise unreadable(f"{file.name} is given twice, so its rows would run twice")
                files[key] = file
        except OSError as error:
            raise unreadable(f"cannot read {_shown(name)}: {error.strerror or error}") from None
    return [*files.values()]


def would_be_listed(path: Path, names: Sequence[str]) -> str | None:
    """Return the folder or glob that will hold a file, once that file exists."""
    if path.name.startswith((".", "_")):
        return None
    path = path.resolve()
    for name in names:
        if Path(name).is_dir():
            folder = Path(name).resolve()
            if path.is_relative_to(folder) and not _is_hidden(path.relative_to(folder).parts):
                return name
        elif glob.has_magic(name) and not is_url(name) and not os.path.lexists(name):
            pattern = Path(name).expanduser().resolve()
            if any(_fits(each.parts, pattern.parts) for each in (path, *path.parents)):
                return name
    return None


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern) or len(pattern) == 1
    return fnmatch(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


class _Listing:
    """What one name stands for.

    Attributes:
        root: The parts of its path before any wildcard.
    """

    def __init__(self, name: str, notes: str, any_extension: bool) -> None:
        self._shown, self._notes, self._any_extension = _shown(name), notes, any_extension
        self._remote = _RemoteStore(name) if is_url(name) else None
        self._store = self._remote or _LocalStore()
        self._path = self._remote.path if self._remote else _with_slashes(name)
        parts = PurePosixPath(os.path.expanduser(self._path)).parts  # noqa: PTH111
        is_plain = not self._remote and os.path.lexists(self._path)
        self.root = [*takewhile(lambda part: is_plain or not glob.has_magic(part), parts)]
        self._checked: set[PurePosixPath] = set()
        self._skipped: list[str] = []

    def files(self, depth: int, *, is_alone: bool) -> Iterator[tuple[str, ListedFile]]:
        """Yield each file with a key that is the same under any of its names.

        Only the folders after the first `depth` parts of a path give columns.
        """
        paths, remote = None if self._path == "-" else self._expand(), self._remote
        for path in paths or [self._path]:
            if paths or not is_alone:  # a shell may have expanded the glob
                self._check_holds_live_rows(path)
            folders = PurePosixPath(path).parts[:-1] if paths or not is_alone else ()
            columns = _partition(folders[depth:])
            if remote:
                file = ListedFile(remote.name_of(path), partial(remote.download, path), columns)
                yield f"{file.name} {path}", file
            else:
                yield os.path.realpath(path), ListedFile(path, None, columns)

    def _expand(self) -> list[str] | None:
        store, path = self._store, self._path
        if (matches := store.matches(path)) is not None:
            fixed, found = len(self.root), []
            wants_hidden = _is_hidden(PurePosixPath(os.path.expanduser(path)).parts[fixed:])  # noqa: PTH111
            for match in sorted(matches, key=_natural):
                if not wants_hidden and _is_hidden(PurePosixPath(match).parts[fixed:]):
                    self._skipped += [match] * bool(named_format(match))
                elif not matches[match]:
                    found.append(match)
                elif "**" not in path:  # which has matched their files too
                    found += self._in_folder(match)
        elif store.is_folder(path):
            found = self._in_folder(path)
        else:
            return None
        found = found if self._remote else self._each_once(found)
        if not found:
            advice = "; for files of other extensions, give --input-format" * bool(self._skipped)
            is_glob = matches is not None
            what = f"no file matches {self._shown}" if is_glob else f"{self._shown} holds no rows"
            raise unreadable(what + advice)
        if self._skipped:
            more = len(self._skipped) - _MOST_NAMED
            logger.warning(
                "left out as hidden, notes, repeats or of no known format: %s%s",
                *(", ".join(self._skipped[:_MOST_NAMED]), f" and {more:,} more" * (more > 0)),
            )
        return found

    def _each_once(self, paths: list[str]) -> list[str]:
        """Leave out the further names that links give to a file."""
        first: dict[Path, str] = {}
        for path in sorted(paths, key=os.path.islink):
            if Path(path).exists() and not Path(path).is_file():  # to open a pipe would hang
                raise unreadable(f"{path} is not a plain file: move it away, or give it by itself")
            if first.setdefault(Path(os.path.realpath(path)), path) != path:
                self._skipped.append(path)
        kept = set(first.values())
        return [path for path in paths if path in kept]

    def _in_folder(self, folder: str) -> list[str]:
        folder = folder.rstrip("/")
        everything = self._store.files_below(folder or "/")
        if "dataset_dict.json" in everything:
            splits = sorted({p.split("/")[0] for p in everything if p.endswith("/state.json")})
            if len(splits) != 1:
                raise unreadable(f"{folder} has the splits {', '.join(splits)}: give one's folder")
            return self._in_folder(f"{folder}/{splits[0]}")
        if {"state.json", "dataset_info.json"} <= {*everything}:
            try:  # the folder may also hold the caches of `map` and `filter`
                listed = json.loads(self._store.read(f"{folder}/state.json"))["_data_files"]
                return [f"{folder}/{PurePosixPath(each['filename']).name}" for each in listed]
            except (ValueError, LookupError, TypeError):
                raise unreadable(f"{folder} has a state.json that lists no files") from None
        files: list[str] = []
        for name in sorted(everything, key=_natural):
            is_aside = _is_hidden(name.split("/")) or re.search(self._notes, name)
            is_rows = named_format(name) or (self._any_extension and not name.endswith(".md"))
            if is_rows and not is_aside:
                files.append(f"{folder}/{name}")
            elif not is_aside or named_format(name):
                self._skipped.append(f"{folder}/{name}")
        return files

    def _check_holds_live_rows(self, path: str) -> None:
        whole = PurePosixPath(path if self._remote else Path(path).absolute().as_posix())
        if _DATASET_CACHE.fullmatch(whole.name):
            raise unreadable(f"{path} is a Dataset's cache of other rows: give its folder")
        for folder in whole.parents:
            if folder in self._checked or not folder.name:
                return
            self._checked.add(folder)
            for log, kind in _TABLE_LOGS.items():
                if self._store.has_match(str(folder), log):
                    raise unreadable(
                        f"{folder} is a table of {kind}, whose files also hold deleted rows: "
                        "export it to Parquet, or load it and use Client.run"
                    )


def _partition(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (each.split("=", 1) for each in folders if "=" in each[1:])
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _with_slashes(path: str) -> str:
    """Windows takes slashes too, so one way of splitting a path serves everywhere."""
    return path.replace(os.sep, "/")


def _shown(name: str) -> str:
    return _without_secrets(name) if is_url(name) else name


def _is_hidden(parts: Sequence[str]) -> bool:
    """Such as Spark's _SUCCESS and _temporary, and Excel's lock files."""
    return any(part.startswith((".", "_", "~$")) and "=" not in part for part in parts)


def _natural(path: str) -> tuple[list[list[str | int]], str]:
    """So that part-2 comes before part-10."""
    names = (re.split("([0-9]+)", name) for name in path.split("/"))
    return [[int(p) if i % 2 else p for i, p in enumerate(name)] for name in names], path
