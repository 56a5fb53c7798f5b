"""A checkpoint's files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from dfastllm.errors import ModelLoadError, describe

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt"]
_INDEX = "model.safetensors.index.json"


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


class Checkpoint:
    """The files of a model or a tokenizer. Weights are fetched only when they are asked for."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        local = Path(source).expanduser()
        self._hub_id = None if local.is_dir() else source
        if self._hub_id is None:
            if revision is not None:
                raise ModelLoadError("--revision applies to a hub id, not to a folder")
            self.folder = local.absolute()
        elif local.exists() or source.startswith(("/", ".", "~")):
            raise ModelLoadError(f"{source} is not a folder")
        else:
            self.folder = self._download(_SMALL_FILES, revision)

    @property
    def name(self) -> str:
        """The last part of the hub id or of the folder's path."""
        in_hub_cache = self.folder.parent.name == "snapshots"
        if in_hub_cache:
            return self.folder.parent.parent.name.rpartition("--")[2]
        return self.folder.name if self.folder.name != ".." else self.folder.resolve().name

    def read_json(self, filename: str) -> dict[str, Any]:
        """Return a JSON file's object; an empty one if the file is absent."""
        path = self.folder / filename
        if not path.exists():
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ModelLoadError(f"its {filename} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelLoadError(f"its {filename} does not hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """Return the safetensors shards, downloading them if need be."""
        shards = self.read_json(_INDEX).get("weight_map", {}).values()
        names = sorted(set(shards)) or ["model.safetensors"]
        if self._hub_id and not all((self.folder / name).exists() for name in names):
            # A snapshot is named for its commit, so the weights belong to the config we read.
            self._download(names, self.folder.name)
        for name in names:
            if not (self.folder / name).is_file():
                raise ModelLoadError(f"it has no {name}; only safetensors weights are loaded")
        return [self.folder / name for name in names]

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        assert self._hub_id is not None
        try:
            return Path(
                snapshot_download(
                    self._hub_id,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                    tqdm_class=_Silent if patterns is _SMALL_FILES else None,
                )
            )
        except (OSError, ValueError) as error:
            raise ModelLoadError(
                f"{self._hub_id} is not a folder, and the hub did not supply it "
                f"({describe(error)}). Check the name and revision; a gated model needs HF_TOKEN"
            ) from error
