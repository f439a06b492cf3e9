"""Keep what the detector found in each text, so that no text is searched twice.

What is kept is a digest of the text and the places of its finds. Those can confirm a guess at a
short text, so the file is owner-only.
"""

import hashlib
import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from splitward.errors import InputError
from splitward.files import cache_folder, open_private, private_dir
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.options import Detection, FieldText, Findings, Kind

log = logging.getLogger(__name__)

FORMAT = 1


class FindingsCache:
    """A detector that remembers: in memory, and in the user's cache folder.

    Attributes:
        known: The findings as JSON, by the digest of their text.
    """

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.known: dict[str, str] = {}
        folder = cache_folder("findings")
        self._path: Path | None = folder and folder / f"format-{FORMAT}.sqlite"

    def __contains__(self, text: str) -> bool:
        return _digest(text) in self.known

    def __getitem__(self, text: str) -> Findings:
        """Give the findings of a text that has been through `search`."""
        identifiers, suspects = (
            [Detection(start, end, Kind(kind), sure) for start, end, kind, sure in spans]
            for spans in json.loads(self.known[_digest(text)])
        )
        return Findings(identifiers, suspects)

    def search(self, passages: Iterable[FieldText]) -> int:
        """Run the detector on those texts that it has not seen, and count them."""
        new = {key: each for each in passages if (key := _digest(each.text)) not in self.known}
        if not new:
            return 0
        detector = self.detector.fingerprint
        with self._opened() as cache:
            for key in list(new) if cache else ():
                query = "SELECT spans, seal FROM findings WHERE detector = ? AND text = ?"
                row = cache and cache.execute(query, (detector, key)).fetchone()
                # A damaged row could hide a name, so it is searched for again.
                if row and row[1] == _digest(f"{detector} {key} {row[0]}"):
                    self.known[key] = row[0]
                    del new[key]
        found = self.detector.find_all(list(new.values())) if new else []
        fresh = dict(zip(new, map(json.dumps, found), strict=True))
        self.known |= fresh
        with self._opened() as cache:
            if cache and fresh:
                rows = ((detector, k, v, _digest(f"{detector} {k} {v}")) for k, v in fresh.items())
                cache.executemany("REPLACE INTO findings VALUES (?, ?, ?, ?)", rows)
        return len(new)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection | None]:
        """The cache only saves time, so the work goes on without one that cannot be used."""
        given = False
        try:
            if self._path:
                private_dir(self._path.parent)
                open_private(self._path, "ab").close()
                with closing(sqlite3.connect(self._path, timeout=60)) as cache, cache:
                    cache.execute(
                        "CREATE TABLE IF NOT EXISTS findings (detector, text, spans, seal, "
                        "PRIMARY KEY (detector, text)) WITHOUT ROWID"
                    )
                    given = True
                    yield cache
        except (OSError, InputError, sqlite3.Error) as error:
            log.warning("%s cannot be used, so texts are searched again: %s", self._path, error)
            self._path = None
        if not given:
            yield None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
