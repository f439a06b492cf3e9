"""Recall of `sanitize` by type on labelled text, exact restoration, and speed.

    python -m benchmarks.sanitize pii_presidio.jsonl [--presidio en_core_web_sm]

Each line of the file has `text`, `spans` and `template_id`. The patterns were developed on the even
templates, so the odd ones are the test.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.options import ENCRYPTED, NOISED
from splitward.protections.sanitize.sanitiser import Sanitiser


def score(rows, find):
    """A value counts as found only if every letter and digit of it is covered."""
    found, ordinary = Counter(), Counter()
    start = time.process_time()
    places = [find(row["text"]) for row in rows]
    seconds = time.process_time() - start
    for row, spans in zip(rows, places, strict=True):
        covered = {at for span in spans for at in range(span.start, span.end)}
        letters = {at for at, character in enumerate(row["text"]) if character.isalnum()}
        others = set(letters)
        for span in row["spans"]:
            own = letters.intersection(range(span["start"], span["end"]))
            found[span["label"]] += own <= covered
            others -= own
        ordinary.update(at in covered for at in others)
    return found, ordinary[True] / ordinary.total(), seconds


def check_round_trips(rows):
    detector = Detector()
    sanitiser = Sanitiser(bytes(32), Marker(detector))
    counts = {group: Counter() for group in ("encrypted", "pseudonym", "noised")}
    start = time.process_time()
    rewritten = [sanitiser.rewrite(row["text"]) for row in rows]
    seconds = time.process_time() - start
    for row, sent in zip(rows, rewritten, strict=True):
        restored = sanitiser.restore(sent)
        for span in detector.find(row["text"]):
            value = row["text"][span.start : span.end]
            group = "encrypted" if span.kind in ENCRYPTED else "pseudonym"
            tally = counts["noised" if span.kind in NOISED else group]
            tally.update(detected=1, still_in_text=value in sent, restored=value in restored)
    for group, tally in counts.items():
        print(f"{group}: {dict(tally)}")
    print(f"rewriting: {len(rows) / seconds:,.0f} records a second")


def presidio_alone(model):
    import spacy
    import tldextract
    from presidio_analyzer import AnalyzerEngine
    from presidio_analyzer.nlp_engine import SpacyNlpEngine

    # Its e-mail check would otherwise fetch the list of public suffixes.
    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=())
    engine = SpacyNlpEngine()
    engine.nlp = {"en": spacy.load(model, exclude=["parser"])}
    analyzer = AnalyzerEngine(nlp_engine=engine)
    return lambda text: analyzer.analyze(text, "en")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--presidio", help="an installed spaCy model")
    parser.add_argument("--half", choices=["odd", "even"], default="odd")
    args = parser.parse_args()
    rows = map(json.loads, args.data.read_text(encoding="utf-8").splitlines())
    rows = [row for row in rows if row["template_id"] % 2 == (args.half == "odd")]
    finders = {"default": Detector().find, "names=cues": Detector(names="cues").find}
    if args.presidio:
        finders["with Presidio"] = Detector(presidio=args.presidio).find
        finders["Presidio alone"] = presidio_alone(args.presidio)
    results = [score(rows, find) for find in finders.values()]
    print(f"{len(rows)} records\n| Type | Values | {' | '.join(finders)} |")
    for label, count in Counter(s["label"] for row in rows for s in row["spans"]).most_common():
        recalls = " | ".join(f"{found[label] / count:.0%}" for found, _, _ in results)
        print(f"| {label} | {count} | {recalls} |")
    print("| Other text replaced | | " + " | ".join(f"{r[1]:.1%}" for r in results) + " |")
    print(
        "| Records a second | | " + " | ".join(f"{len(rows) / r[2]:,.0f}" for r in results) + " |"
    )
    check_round_trips(rows)


if __name__ == "__main__":
    main()
