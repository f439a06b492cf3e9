"""What `sanitize` leaves of a clinical file: its drug names, and the same choice in every turn.

    python -m benchmarks.stand_ins_text mts_dialog_train.jsonl mts_dialog_valid.jsonl

Both are counted by comparing the words of each text before and after, without the detector.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from scipy.stats import binomtest

from splitward.data.reading import read_records
from splitward.protections.sanitize.corrections import ReplacementOptions
from splitward.protections.sanitize.marking import Marker
from splitward.protections.sanitize.sanitiser import Sanitiser

LINES = Path(__file__).with_name("mts_drugs.txt").read_text().splitlines()
DRUGS = {word for line in LINES if not line.startswith("#") for word in line.split()}


def words(text):
    return Counter(re.findall(r"[^\W\d_]{2,}", text))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--names", default="models")
    parser.add_argument("--skip", type=int, default=0, help="first records to leave uncounted")
    arguments = parser.parse_args()
    records = [record for file in arguments.files for record in read_records(file)]
    sanitiser = Sanitiser(bytes(32), Marker.from_options(ReplacementOptions(names=arguments.names)))
    sanitiser.survey(records)
    every, gone, as_written, in_any_case = Counter(), Counter(), Counter(), Counter()
    for number, record in list(enumerate(records))[arguments.skip :]:
        rewritten, _ = sanitiser.rewrite_record(record, number)
        before, after = (list(map(words, each.texts)) for each in (record, rewritten))
        replaced = [old - new for old, new in zip(before, after, strict=True)]
        kept = [old & new for old, new in zip(before, after, strict=True)]
        every.update(sum(before, Counter()))
        gone.update(sum(replaced, Counter()))
        for here, there in ((0, 1), (1, 0)):
            as_written.update(replaced[here].keys() & kept[there].keys())
            in_any_case.update({*map(str.lower, replaced[here])} & {*map(str.lower, kept[there])})
    drugs, lost = (
        Counter({word: n for word, n in each.items() if word.lower() in DRUGS})
        for each in (every, gone)
    )
    stay = binomtest(drugs.total() - lost.total(), drugs.total())
    print(
        f"{len(records) - arguments.skip} records; {gone.total()} of {every.total()} words replaced"
    )
    print(f"drug names that stay: {stay.k} of {stay.n}, {stay.proportion_ci()}; not {dict(lost)}")
    for title, found in (("as written", as_written), ("in any case", in_any_case)):
        print(f"replaced in one turn, kept in the other, {title}: {found.total()}, {dict(found)}")


if __name__ == "__main__":
    main()
