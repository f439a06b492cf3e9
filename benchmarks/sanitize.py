"""The share of identifiers that `sanitize` finds in labelled text, beside other detectors.

    python -m benchmarks.sanitize pii_presidio.jsonl --lower --fresh-names
    python -m benchmarks.sanitize pii_presidio.jsonl --lower --with models,lists,capitals,\\
        dslim/bert-base-NER,openai/privacy-filter,presidio:en_core_web_lg

Each line of the file has `text` and `spans`, each with `start`, `end` and `label`. If lines have a
`template_id`, the odd templates are the test: the rules were developed on the even ones.
"""

import argparse
import json
import os
import time
from collections import Counter, defaultdict
from itertools import cycle
from pathlib import Path

import regex
from faker import Faker
from scipy.stats import binomtest

from splitward.data.records import Record
from splitward.protections.sanitize.corrections import ReplacementOptions
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.taggers import OTHER, Tagger

WORD = regex.compile(r"[\pL\pM\pN]+")
LOCALES = (
    "en_US en_IN en_KE en_NZ yo_NG ig_NG zu_ZA id_ID vi_VN tr_TR es_MX ga_IE lt_LT ro_RO fr_CA"
)


def run_pipeline(names, texts):
    """What users get: one decision for the whole file. Also what the detector found unaided."""
    marker = Marker.from_options(ReplacementOptions(names=names))
    records = [Record(text) for text in texts]
    alone = [marked.spans for marked in marker.survey(records)]
    marks = [marker.mark(record)[0] for record in records]
    assert [each.readable.text for each in marks] == texts, "an escape has moved the labels"
    return {f"names={names}": [each.spans for each in marks], f"names={names}, by record": alone}


def run_model(name, texts):
    """A word counts if the model gives any part of it a probability over 0.05."""
    found = []
    for text, scores in zip(texts, Tagger(name).tag(texts), strict=True):
        likely = scores[:, :OTHER].sum(1) > 0.05
        found.append([w.span() for w in WORD.finditer(text) if likely[slice(*w.span())].any()])
    return {name: found}


def run_presidio(model, texts):
    import spacy
    import tldextract
    from presidio_analyzer import AnalyzerEngine
    from presidio_analyzer.nlp_engine import SpacyNlpEngine

    # Its e-mail check would otherwise fetch the list of public suffixes.
    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=())
    engine = SpacyNlpEngine()
    engine.nlp = {"en": spacy.load(model, exclude=["parser"])}
    analyzer = AnalyzerEngine(nlp_engine=engine)
    return {"Presidio": [[(s.start, s.end) for s in analyzer.analyze(t, "en")] for t in texts]}


def run(detector, texts):
    if detector.startswith("presidio:"):
        return run_presidio(detector.partition(":")[2], texts)
    return (run_model if "/" in detector else run_pipeline)(detector, texts)


def name_words(rows):
    spans = ((row["text"], span) for row in rows for span in row["spans"])
    names = (text[s["start"] : s["end"]] for text, s in spans if s["label"] == "PERSON")
    return [{word for word in WORD.findall(name.lower()) if len(word) > 1} for name in names]


def with_fresh_names(rows, used):
    """The records that name a person, with names of which no word is in `used` or comes twice."""
    fakers = [Faker(locale) for locale in LOCALES.split()]
    for faker in fakers:
        faker.seed_instance(0)
    fakers, used = cycle(fakers), set(used)

    def draw(surname):
        while True:
            faker = next(fakers)
            name = faker.last_name() if surname else faker.first_name()
            if used.isdisjoint(words := WORD.findall(name.lower())):
                used.update(words)
                return name

    for row in (row for row in rows if name_words([row])):
        text, spans, done = "", [], 0
        for span in sorted(row["spans"], key=lambda span: span["start"]):
            text += row["text"][done : span["start"]]
            value, done = row["text"][span["start"] : span["end"]], span["end"]
            if span["label"] == "PERSON":
                value = f"{draw(False)} {draw(True)}" if " " in value else draw(len(used) % 2)
            spans.append(span | {"start": len(text), "end": len(text) + len(value)})
            text += value
        yield {"text": text + row["text"][done:], "spans": spans}


def in_lower_case(rows):
    def lower(text):  # İ would become two characters.
        return "".join(character.lower()[0] for character in text)

    return [row | {"text": lower(row["text"])} for row in rows]


def score(rows, places):
    """A value counts as found only if every letter and digit of it is covered."""
    tallies = defaultdict(Counter)
    for row, spans in zip(rows, places, strict=True):
        covered = {at for span in spans for at in range(*span[:2])}
        letters = {at for at, character in enumerate(row["text"]) if character.isalnum()}
        others = set(letters)
        for span in row["spans"]:
            own = letters.intersection(range(span["start"], span["end"]))
            tallies[span["label"]][own <= covered] += 1
            others -= own
        for word in WORD.finditer(row["text"]):
            if word.start() in others:
                tallies["other words"][not covered.isdisjoint(range(*word.span()))] += 1
    return tallies


def describe(tally):
    low, high = binomtest(tally[True], tally.total()).proportion_ci()
    share = tally[True] / tally.total()
    return f"{tally[True]}/{tally.total()} = {share:.1%} ({low:.1%} to {high:.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--with", dest="detectors", default="models")
    parser.add_argument("--half", choices=["odd", "even"], default="odd")
    parser.add_argument("--lower", action="store_true", help="also in lower case")
    parser.add_argument("--fresh-names", action="store_true", help="also with other names")
    args = parser.parse_args()
    os.environ["SPLITWARD_CACHE"] = ""
    every = [json.loads(line) for line in args.data.read_bytes().splitlines()]
    half = int(args.half == "odd")
    sets = {"as typed": [row for row in every if row.get("template_id", half) % 2 == half]}
    other = set().union(*name_words(r for r in every if r.get("template_id", half) % 2 != half))
    names = name_words(sets["as typed"])
    print(f"{sum(bool(n & other) for n in names)} of {len(names)} names share a word with the rest")
    if args.fresh_names:
        sets["fresh names"] = list(with_fresh_names(sets["as typed"], other.union(*names)))
    if args.lower:
        sets |= {f"{name}, lower case": in_lower_case(rows) for name, rows in sets.items()}
    for detector in args.detectors.split(","):
        for title, rows in sets.items():
            start = time.perf_counter()
            results = run(detector, [row["text"] for row in rows])
            seconds = time.perf_counter() - start
            for name, places in results.items():
                print(f"\n{name}; {title}; {len(rows)} records in {seconds:.0f} s")
                for label, tally in sorted(score(rows, places).items()):
                    print(f"  {label}: {describe(tally)}", flush=True)


if __name__ == "__main__":
    main()
