"""From the names that a user gives to the input's files, in the order in which they are read."""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, Protocol
from urllib.parse import unquote

from dfastllm_producer.files.formats import named_format
from dfastllm_producer.files.records import unreadable
from dfastllm_producer.files.remote import RemoteStore, is_url, shown_url

# Beside its rows' files, such a table keeps those of rows that have been deleted.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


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


class _Store(Protocol):
    def is_folder(self, path: str) -> bool: ...

    def files_below(self, path: str) -> list[str]: ...

    def matches(self, path: str) -> list[str] | None: ...

    def read(self, path: str) -> bytes: ...


class _Disk:
    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    def files_below(self, path: str) -> list[str]:
        def refuse(error: OSError) -> None:  # or an unreadable folder's rows would be left out
            raise error

        walk = os.walk(path, onerror=refuse, followlinks=True)
        return [
            (Path(at) / name).relative_to(path).as_posix() for at, _, all in walk for name in all
        ]

    def matches(self, path: str) -> list[str] | None:
        if not glob.has_magic(path) or os.path.lexists(path):
            return None
        found = glob.glob(os.path.expanduser(path), recursive=True)  # noqa: PTH111, PTH207
        return [each for each in found if not self.is_folder(each)]

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()


def list_files(names: Sequence[str], *, any_extension: bool = False) -> list[ListedFile]:
    """Expand folders and globs, each in natural order, and keep the order of the names."""
    files: dict[str, ListedFile] = {}
    for name in names:
        shown = shown_url(name) if is_url(name) else name
        try:
            for file in _expand(name, shown, any_extension):
                is_local = not file.download and file.name != "-"
                if (key := os.path.realpath(file.name) if is_local else file.name) in files:
                    raise unreadable(f"{file.name} is given twice, so its rows would run twice")
                files[key] = file
        except OSError as error:
            raise unreadable(f"cannot read {shown}: {error.strerror or error}") from None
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
            if _fits(path.parts, pattern.parts):
                return name
    return None


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern) or len(pattern) == 1
    return fnmatch(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _expand(name: str, shown: str, any_extension: bool) -> Iterator[ListedFile]:
    remote = RemoteStore(name) if is_url(name) else None
    store: _Store = remote or _Disk()
    path = remote.path if remote else name

    def listed(path: str, folders: Sequence[str] = ()) -> ListedFile:
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
        partition = {unquote(n): None if v == _HIVE_NULL else unquote(v) for n, v in pairs}
        if remote:
            return ListedFile(remote.name_of(path), partial(remote.download, path), partition)
        return ListedFile(path, None, partition)

    if (matches := None if name == "-" else store.matches(path)) is not None:
        if not matches:
            raise unreadable(f"no file matches {shown}")
        fixed = re.split(r"[*?\[]", os.path.expanduser(path))[0].count("/")  # noqa: PTH111
        for match in sorted(matches, key=_natural):
            yield listed(match, match.split("/")[fixed:-1])
    elif name != "-" and store.is_folder(path):
        for below in _in_folder(store, path.rstrip("/"), shown, any_extension):
            yield listed(f"{path.rstrip('/')}/{below}", below.split("/")[:-1])
    else:
        yield listed(path)


def _in_folder(store: _Store, folder: str, shown: str, any_extension: bool) -> list[str]:
    everything = store.files_below(folder or "/")
    _check_is_plain(everything, shown)
    if "dataset_dict.json" in everything:
        splits = sorted({p.split("/")[0] for p in everything if p.endswith("/state.json")})
        if len(splits) != 1:
            advice = f"give one of them, as in {shown.rstrip('/')}/{next(iter(splits), 'train')}"
            raise unreadable(f"{shown} has the splits {', '.join(splits)}: {advice}")
        inner = _in_folder(store, f"{folder}/{splits[0]}", shown, any_extension)
        return [f"{splits[0]}/{name}" for name in inner]
    if {"state.json", "dataset_info.json"} <= {*everything}:
        try:  # the folder may also hold the caches of `map` and `filter`
            state = json.loads(store.read(f"{folder}/state.json"))
            return [PurePosixPath(each["filename"]).name for each in state["_data_files"]]
        except (ValueError, LookupError, TypeError):
            raise unreadable(f"{shown} has a state.json that does not list its files") from None
    visible = [name for name in everything if not _is_hidden(name.split("/"))]
    files = sorted((n for n in visible if any_extension or named_format(n)), key=_natural)
    if not files:
        advice = "; for files of other extensions, give --input-format" * bool(visible)
        raise unreadable(f"{shown} holds no file of rows{advice}")
    return files


def _check_is_plain(files: Collection[str], shown: str) -> None:
    for name in files:
        is_iceberg = name.startswith("metadata/") and name.endswith(".metadata.json")
        if kind := "Iceberg" if is_iceberg else _TABLE_LOGS.get(name.split("/")[0]):
            raise unreadable(
                f"{shown} is a table of {kind}, whose files also hold deleted rows: export it to "
                "Parquet, or load it and use Client.run"
            )


def _is_hidden(parts: Sequence[str]) -> bool:
    """Such as Spark's _SUCCESS and _temporary, and Excel's lock files."""
    return any(part.startswith((".", "_", "~$")) and "=" not in part for part in parts)


def _natural(path: str) -> tuple[list[list[str | int]], str]:
    """So that part-2 comes before part-10."""
    names = (re.split("([0-9]+)", name) for name in path.split("/"))
    return [[int(p) if i % 2 else p for i, p in enumerate(name)] for name in names], path
