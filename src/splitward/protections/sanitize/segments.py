"""Choose the sentences that the model reads: those with a word that could be an identifier.

Most sentences have only everyday words in everyday places, and reading them is most of the cost.
"""

from bisect import bisect_right
from collections.abc import Sequence

import regex

from splitward.protections.sanitize.lexicon import WordClass, frequency, load_lexicon
from splitward.protections.sanitize.options import fold_token
from splitward.protections.sanitize.words import DETERMINED, Word, split_sentences

_WHOLE = 160
"""A passage of up to this many characters is read whole, for its context."""
_SHORT_SENTENCE = 24
# Where a bare noun may be a person: as a subject, as a whole answer, or as an object.
_NAME_SLOT = regex.compile(
    r"(?i)(?<=(?:^|[.!?:\n\"])\s{0,2})\w++(?:\s*$|[.\n\"]|, your?\b|['\u2019]s| (?:is|was|has|had|"
    r"can|will|did|does|said|came|fell|took|went|got|felt|and I|\w{3,}(?:ed|[^s]s))"
    r"(?:n?['\u2019]t)?\b)"
    r"|(?<=\b(?:tell|told|ask(?:ed)?|call(?:ed)?|saw|seen|me+t|give|gave|let|thanks?|with|for|by|"
    r"from|about|this is|it['\u2019]s|I['\u2019]m|I am|(?:sp\w+|talk\w*|said|sent|it|this) to) )"
    r"\w++(?:\s*$|[.,?!\n\"]|['\u2019]s| (?:that|to|about|in|on|at|if|the|and|know|today|please)\b)"
)
_MODAL = regex.compile(
    r"(?i)(?<=\b(?:i|we|you|he|she|it|they|that|this|there|which|patient) )(?:will|may)\b"
    r"|(?:will|may) (?:i|we|you|he|she|it|they|that|the|be|have|not|need)\b"
)


def _is_candidate(text: str, word: Word) -> bool:
    """Whether it could be an identifier, so that its sentence is worth the model's time."""
    if word.exempt or word.sort in (WordClass.MEDICAL, WordClass.NUMBER):
        return word.hinted and word.text.istitle() and not word.exempt
    if word.kind or word.sort in (WordClass.NAME, WordClass.UNKNOWN, WordClass.SCRIPT):
        return True
    if word.sort is WordClass.GRAMMAR:
        return word.capital and word.text[1:].isalpha()
    lists, folded = load_lexicon(), fold_token(word.text)
    if word.capital or folded in ("street", "st", "road", "avenue", "lane", "hospital", "address"):
        return True
    if word.sort is WordClass.EITHER:
        if folded in ("will", "may"):
            return not _MODAL.match(text, word.start)
        usual = frequency(folded) > (3e-4 if folded in lists.english_names else 1e-5)
        if word.hinted or not (usual or DETERMINED.match(text, word.start)):
            return True
    elif word.text in lists.diagnoses or len(folded) > 9 or frequency(folded) > 4e-4:
        return False
    return folded in lists.nouns and (word.hinted or bool(_NAME_SLOT.match(text, word.start)))


def choose_segments(text: str, words: Sequence[Word], *, whole: bool) -> list[tuple[int, int]]:
    """Choose the stretches of a text that the model must read."""
    starts = [word.start for word in words if whole or _is_candidate(text, word)]
    if starts and len(text) <= _WHOLE:
        return [(0, len(text))]
    bounds = [0, *split_sentences(text)]
    segments: list[tuple[int, int]] = []
    for index in sorted({bisect_right(bounds, start) - 1 for start in starts}):
        start, end = bounds[index : index + 2]
        if end - start < _SHORT_SENTENCE:  # A bare answer needs its question.
            start = bounds[max(0, index - 1)]
        if segments and start <= segments[-1][1]:
            start = segments.pop()[0]
        segments.append((start, end))
    return segments
