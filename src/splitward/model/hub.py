"""Where a model's files are: in a folder, or on the hub. Light to import."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from splitward.errors import InputError
from splitward.model.model_files import first_line
from splitward.terminal import unguarded

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@.*)?")
_BOUND = "SPLITWARD_HUB_SECONDS"
_DEFAULT_SECONDS = 30.0
_LINE_SECONDS = 5.0


def local_folder(name: str) -> Path | None:
    """The folder that `name` is, or None for what may be a name on the hub."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111  Path's raises for an unknown user.
    if name and folder.is_dir():
        return folder.resolve()
    if _HUB_NAME.fullmatch(name) and not ("." in name and folder.is_file()):
        return None
    if folder.is_file():
        raise InputError(f"{name} is a file; give --model the folder that holds its config.json")
    raise InputError(
        f"there is no model folder {name!r}; if it has moved, give its new place with --model"
    )


def download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The cache's folder for these files. Where the hub is silent, the cached ones will do."""
    from huggingface_hub import constants, get_session, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    wait = _Wait(f"the model hub at {constants.ENDPOINT}", repository)

    class Bar(tqdm):
        """Shows nothing when the files are already in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"delay": 1, "leave": False, "file": unguarded(sys.stderr)}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            wait.hear()
            return super().update(n)

    try:
        with wait.watching(get_session().event_hooks):
            folder = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=Bar,
            )
        return Path(folder)
    except Exception as error:  # The hub's client passes on those of whichever HTTP library it has.
        if not wait.is_over:
            reason = first_line(error)
            raise InputError(
                f"model {repository!r} is not a folder, and the hub did not give it: {reason}"
            ) from None
    raise InputError(
        f"model {repository!r} is not a folder or in the cache, and {wait.hub} gave no answer in "
        f"{wait.seconds:g} s. Check the network and HF_ENDPOINT, or raise {_BOUND}"
    )


class _Wait:
    """A bound on the hub's silence, and a line that says what is awaited."""

    def __init__(self, hub: str, repository: str) -> None:
        self.hub, self._repository = hub, repository
        self._chosen = os.environ.get(_BOUND)
        self.seconds = 0.0
        with suppress(ValueError):
            self.seconds = float(self._chosen or _DEFAULT_SECONDS)
        if not 0 < self.seconds <= threading.TIMEOUT_MAX:
            raise InputError(f"{_BOUND} must be a positive number of seconds")
        self.hear()

    def hear(self, *_: object) -> None:
        self._heard = time.monotonic()

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._heard

    @property
    def is_over(self) -> bool:
        return self._silence >= self.seconds

    @contextmanager
    def watching(self, hooks: dict[str, list[Any]]) -> Iterator[None]:
        """`hooks` are those of the hub's HTTP client, which is the only way to its timeouts."""
        done = threading.Event()
        threading.Thread(target=self._tell, args=(done,), daemon=True).start()
        hooks["request"].append(self._bound)
        hooks["response"].append(self.hear)
        try:
            yield
        finally:
            done.set()
            hooks["request"].remove(self._bound)
            hooks["response"].remove(self.hear)

    def _bound(self, request: Any) -> None:
        from huggingface_hub.errors import OfflineModeIsEnabled

        timeouts = request.extensions["timeout"]
        # A file's transfer has the hub's own timeouts, which stand unless the user chose ours.
        if self._chosen or timeouts["read"] is None:
            if self.is_over:
                raise OfflineModeIsEnabled  # It ends the retries, and turns to the cache.
            request.extensions["timeout"] = dict.fromkeys(timeouts, self.seconds)

    def _tell(self, done: threading.Event) -> None:
        period = min(_LINE_SECONDS, self.seconds / 3)
        while not done.wait(period):
            if self._silence >= period * 0.9:
                log.info(
                    "waiting for %s to send %s: %.0f s so far (%s sets the limit)",
                    *(self.hub, self._repository, self._silence, _BOUND),
                )
