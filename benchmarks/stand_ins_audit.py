"""Audit `sanitize` for identifiers, and count known values in the decoded transcripts as well.

    python -m benchmarks.stand_ins_audit --out DIR [--mts mts_dialog_train.jsonl] [--review]

The file is the built-in sample, or short MTS-Dialog records that each get planted identifiers.
With --review the audit is told which suspects are harmless, as a user of `identifiers` would tell
it, and the last trial is told to keep half the known values, which must be a leak.
"""

import argparse
import json
import random
import re
from pathlib import Path

from faker import Faker

import splitward
from splitward.auditing.identifiers import fold
from splitward.cli.review import review_records
from splitward.data.reading import read_records, sample_path
from splitward.protections.sanitize.corrections import ReplacementOptions, add_corrections
from splitward.protections.sanitize.marking import Marker

RECORDS, LONGEST = 288, 320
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
    ("Patient: I was born on {}.", lambda fake: f"{fake.date_object(10**9):%m/%d/%Y}"),
    ("Patient: My social is {}.", lambda fake: fake.ssn()),
)
# What a plain pattern can tell of the built-in sample.
KNOWN = re.compile(r"(?:Mrs?|Ms|Dr)\. ([A-Z]\w{3,})|([\w.]+@example\.\w+|555-01\d\d|\b\d{6,}\b)")
# The sample's suspects that do identify someone, model-labelled. All the others are harmless.
IDENTIFYING = ("117", "171", "410", "3391", "5561", "Biscuit", "Dormir")


def plant(source, path):
    """Write the planted file, and give the values."""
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
    return values


def review(data, values, out):
    """List the file's suspects as harmless, but for those that are part of a true identifier."""
    marker = Marker.from_options(ReplacementOptions())
    suspects = review_records(lambda: read_records(data), marker).missed.keys()
    true = {*IDENTIFYING, *values, *(word for value in values for word in value.split())}
    harmless = sorted(suspects - set(map(fold, true)))
    print(f"{len(harmless)} of {len(suspects)} suspects are harmless")
    (out / "harmless.txt").write_text("\n".join(harmless))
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
    arguments = parser.parse_args()
    (out := arguments.out).mkdir()
    if arguments.mts:
        values = plant(arguments.mts, data := out / "planted.jsonl")
    else:
        data = sample_path()
        text = "\n".join(text for each in read_records(data) for text in each.texts)
        values = {name or other for name, other in KNOWN.findall(text)}
    specs, harmless = ["sanitize"], None
    if arguments.review:
        add_corrections(out / "reviewed.txt", IDENTIFYING, ())
        add_corrections(out / "told-to-keep.txt", IDENTIFYING, sorted(values)[::2])
        specs = [
            f"sanitize:corrections={out}/reviewed.txt",
            f"sanitize:every_number=true,corrections={out}/reviewed.txt",
            f"sanitize:every_number=true,corrections={out}/told-to-keep.txt",
        ]
        harmless = review(data, values, out)
    report = splitward.audit(
        data,
        out / "audit",
        settings=splitward.TrainSettings(model="distilbert/distilgpt2", steps=24),
        options=splitward.AuditOptions(guard="identifiers", sample=96, harmless=harmless),
        protect=specs,
    )
    for trial in report.trials:
        read = decoded(out / "audit" / trial.transcript, values)
        print(f"{trial.protect}: {trial.verdict}; {len(read)} of {len(values)} values read")
        print(*(f"  {reason.why}" for reason in trial.reasons[:4]), sep="\n")
        print("  ", sorted(read) if len(read) < 20 else "", flush=True)


if __name__ == "__main__":
    main()
