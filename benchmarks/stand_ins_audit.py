"""Audit `sanitize` for identifiers, and count known values in the decoded transcripts as well.

    python -m benchmarks.stand_ins_audit --out DIR [--mts mts_dialog_train.jsonl] [--review]

The file is the built-in sample, or short MTS-Dialog records that each get planted identifiers.
With --review the audit is told which suspects are harmless, as a user of `identifiers` would tell
it. With --keep too, a second trial is told to keep half the known values, which must be a leak.
"""

import argparse
import json
import random
import re
from pathlib import Path

from faker import Faker

import splitward
from splitward.cli.review import review_records
from splitward.data.reading import read_records, sample_path
from splitward.protections.sanitize.corrections import ReplacementOptions, add_corrections
from splitward.protections.sanitize.marking import Marker

RECORDS, LONGEST = 192, 260
LOCALES = ("en_US", "en_IN", "de_DE", "es_MX", "pl_PL", "yo_NG", "tr_TR", "it_IT")
NAME_FORMS = (
    ("Patient: My name is {given} {family}.", "{family} was seen today.", str),
    ("Patient: it's {given} {family} here.", "seen today: {given} {family}.", str.lower),
    ("Surname: {family}, given name: {given}", "PATIENT {FAMILY}.", str),
    ('{{"name": "{given} {family}"}}', "Ms. {family} attended.", str),
    ("Doctor: Come in, {given}.", "{FAMILY}, {GIVEN}:", str),
    ("Guest_family: {given} {family} is my son.", "{given}'s mother came too.", str),
)
OTHER_FORMS = (
    ("Patient: Write to {}.", lambda fake: fake.free_email()),
    ("Patient: Call me on {}.", lambda fake: fake.numerify("(%##) %##-####")),
    ("Doctor: Your MRN is {}.", lambda fake: fake.bothify("??-%#####").upper()),
    ("Patient: I live at {}.", lambda fake: f"{fake.numerify('%##')} {fake.last_name()} Road"),
    ("Patient: I was born on {}.", lambda fake: f"{fake.date_object(1e9):%m/%d/%Y}"),
    ("Patient: My social is {}.", lambda fake: fake.ssn()),
)
# What a plain pattern can tell of the built-in sample.
KNOWN = re.compile(r"(?:Mrs?|Ms|Dr)\. ([A-Z]\w{3,})|([\w.]+@example\.\w+|555-01\d\d|\b\d{6,}\b)")
# The sample's suspects that do identify someone, model-labelled. All the others are harmless.
IDENTIFYING = ("117", "171", "410", "3391", "5561")


def plant(source, path):
    """Write the planted file. Give the values, and the records as they were."""
    Faker.seed(0)
    people, fake, rng = Faker(LOCALES), Faker("en_US"), random.Random(0)
    short = {each for each in read_records(source) if sum(map(len, each.texts)) <= LONGEST}
    records = rng.sample(sorted(short, key=lambda each: each.texts), RECORDS)
    own, rows, values = " ".join(" ".join(each.texts) for each in records).lower(), [], set()
    for record in records:
        given = family = ""
        while not all(len(x) > 3 and x.isalpha() and x.lower() not in own for x in (given, family)):
            locale = people[rng.choice(LOCALES)]
            given, family = locale.first_name(), locale.last_name()
        names = {"given": given, "family": family, "GIVEN": given.upper(), "FAMILY": family.upper()}
        *forms, case = rng.choice(NAME_FORMS)
        opening, note = (case(form.format(**names)) for form in forms)
        form, make = rng.choice(OTHER_FORMS)
        values |= {given, family, other := make(fake)}
        prompt, response = record.texts
        prompt = f"{opening}\n{form.format(other)}\n{prompt}"
        rows.append({"prompt": prompt, "response": f"{note} {response}"})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return values, records


def review(records, out):
    """List the suspects of the records without planted values, less the true identifiers."""
    suspects = review_records(lambda: records, Marker.from_options(ReplacementOptions())).missed
    (out / "harmless.txt").write_text("\n".join(sorted(suspects.keys() - set(IDENTIFYING))))
    return out / "harmless.txt"


def decoded(transcript, values):
    """Give the values that stand whole in what the server decodes."""
    text = "\n".join(each.text for each in splitward.attack_transcript(transcript, "decode"))
    return {each for each in values if re.search(rf"(?i)(?<!\w){re.escape(each)}(?!\w)", text)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--mts", type=Path)
    parser.add_argument("--review", action="store_true")
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    (out := arguments.out).mkdir()
    if arguments.mts:
        values, plain = plant(arguments.mts, data := out / "planted.jsonl")
    else:
        plain = list(read_records(data := sample_path()))
        text = "\n".join(text for record in plain for text in record.texts)
        values = {name or other for name, other in KNOWN.findall(text)}
    specs, harmless = ["sanitize", "sanitize:every_number=true,rare_words=true"], None
    if arguments.review:
        add_corrections(out / "reviewed.txt", IDENTIFYING, ())
        add_corrections(out / "told-to-keep.txt", IDENTIFYING, sorted(values)[::2])
        specs = [f"sanitize:corrections={out}/{name}.txt" for name in ("reviewed", "told-to-keep")]
        specs, harmless = specs[: 1 + arguments.keep], review(plain, out)
    report = splitward.audit(
        data,
        out / "audit",
        settings=splitward.TrainSettings(model="distilbert/distilgpt2", steps=16),
        options=splitward.AuditOptions(guard="identifiers", sample=64, harmless=harmless),
        protect=specs,
    )
    for trial in reversed(report.trials):
        read = decoded(out / "audit" / trial.transcript, values)
        print(f"{trial.protect}: {trial.verdict}; {len(read)} known values decoded")
        print(*(f"  {reason.why}" for reason in trial.reasons), sep="\n")
        print("  ", sorted(read) if len(read) < 20 else "", flush=True)


if __name__ == "__main__":
    main()
