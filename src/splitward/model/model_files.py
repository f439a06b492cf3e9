"""The JSON files of a model's folder, read within limits, so that damage to one is named."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from splitward.data.limits import load_json
from splitward.errors import InputError

LARGEST_JSON = 256_000_000
"""Bytes. The largest real tokenizers have about a seventh of this."""
MOST_BLOCKS = 10_000
_TOKENIZER_SETTINGS = ("tokenizer_config", "special_tokens_map", "added_tokens", "chat_template")
_VOCABULARIES = ("tokenizer", "vocab")


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged ({cause}); fetch it again")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def read_object(path: Path) -> dict[str, Any]:
    _require_small(path)
    try:
        values = load_json(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise damaged(path, first_line(error)) from None
    if not isinstance(values, dict):
        raise damaged(path, "it holds no JSON object")
    return values


def check_config(folder: Path) -> None:
    """Transformers makes lists as long as the counts in a configuration, so they come first."""
    path = folder / "config.json"
    if not path.exists():
        raise InputError(f"{folder} is not a model's folder: it has no config.json")
    values = read_object(path)
    for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers"):
        if key in values and not (type(values[key]) is int and 0 < values[key] <= MOST_BLOCKS):
            raise damaged(path, f"{key} must be from 1 to {MOST_BLOCKS:,}")


def shard_names(folder: Path) -> list[str]:
    """The files of weights, by the folder's index if it has one."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return ["model.safetensors"]
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_inside, shards.values())):
        raise damaged(index, "its weight_map must name a file in this folder for each tensor")
    return sorted(set(shards.values())) or ["model.safetensors"]


@contextmanager
def reading_tokenizer(folder: Path, name: str) -> Iterator[None]:
    """Check the tokenizer's files, and turn any failure to use them into a refusal."""
    for path in _present(folder, _TOKENIZER_SETTINGS):
        read_object(path)
    vocabularies = _present(folder, _VOCABULARIES)
    for path in vocabularies:
        _require_small(path)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Tokenizers raises bare Exceptions, and panics.
        # These are large, so they are parsed a second time only to find the one at fault.
        for path in vocabularies:
            read_object(path)
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{name} has no usable tokenizer ({cause}); fetch its tokenizer.json and "
            "tokenizer_config.json again"
        ) from None


def _present(folder: Path, stems: tuple[str, ...]) -> list[Path]:
    return [path for stem in stems if (path := folder / f"{stem}.json").exists()]


def _require_small(path: Path) -> None:
    if not path.is_file():
        raise damaged(path, "it is not a file")
    if path.stat().st_size > LARGEST_JSON:
        raise damaged(path, f"it is over the limit of {LARGEST_JSON:,} bytes")


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
