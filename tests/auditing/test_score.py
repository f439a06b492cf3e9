import random

import pytest
from scipy import stats

from splitward.auditing.identifiers import Finder
from splitward.auditing.metrics import bleu, net_mean, net_share, rouge_l, sample_needed, twins
from splitward.auditing.score import Generated, Scorer, supervised
from splitward.data.example import Example, Part


def decode(tokens):
    return "".join(map(chr, tokens))


def record(prompt, response):
    """One token a character, in the template `<prompt|response>`."""
    parts = [Part.TEMPLATE, *[Part.PROMPT] * len(prompt), Part.TEMPLATE]
    trained = [False] * len(parts) + [True] * (len(response) + 1)
    parts += [*[Part.RESPONSE] * len(response), Part.TEMPLATE]
    return Example(tuple(map(ord, f"<{prompt}|{response}>")), tuple(parts), tuple(trained))


def noise(rng, length):
    return "".join(chr(0xA000 + rng.randrange(200)) for _ in range(length))


def records(count, seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(15, 25), rng.randint(20, 40)) for _ in range(count)]
    return [record(noise(rng, prompt), noise(rng, response)) for prompt, response in sizes]


SENT = records(16, seed=1)
SCORER = Scorer(records(64, seed=2), decode)


def score(guesses, sent=SENT, **options):
    return SCORER.score("last", guesses, sent, **options)[0]


def leaks(window):
    return {part.part: part.leak.value for part in window.parts}


def test_perfect_guesses_score_one():
    window = score([r.ids for r in SENT])
    assert (window.token_accuracy, window.rouge_l, window.ap) == (1, 1, 1)
    assert leaks(window) == {"prompt": 1, "response": 1}
    assert window.tokens == sum(len(r) - 3 for r in SENT)


def test_shuffling_padding_and_decoys_hide_nothing():
    guesses = [(*r.ids, *[ord(">")] * (90 - len(r))) for r in SENT]
    guesses += [r.ids for r in records(40, seed=3)]
    random.Random(0).shuffle(guesses)
    window = score(guesses)
    assert window.token_accuracy == 1
    assert leaks(window) == {"prompt": 1, "response": 1}


def test_a_chance_match_far_into_the_padding_dilutes_nothing():
    text = Example(tuple(range(10, 30)), (Part.RESPONSE,) * 20, (False,) + (True,) * 19)
    window = score([(*text.ids[:-1], *[7] * 200, text.ids[-1])], [text])
    assert window.rouge_l > 0.9


def test_records_packed_into_one_sequence_hide_nothing():
    window = score([SENT[0].ids + SENT[1].ids], SENT[:2])
    assert min(leaks(window).values()) > 0.9


def test_a_repeated_record_counts_once_and_by_its_best_guess():
    junk = [r.ids for r in records(16, seed=3)]
    window = score(junk + [r.ids for r in SENT], SENT + SENT)
    assert {part.leak.n for part in window.parts} == {16}
    assert leaks(window) == {"prompt": 1, "response": 1}


def test_recovering_only_the_template_scores_nothing():
    guesses = [
        [t if p is Part.TEMPLATE else 7 for t, p in zip(r.ids, r.parts, strict=True)] for r in SENT
    ]
    window = score(guesses)
    assert (window.token_accuracy, window.rouge_l) == (0, 0)


def test_the_first_position_counts():
    text = Example(tuple(range(10, 20)), (Part.RESPONSE,) * 10, (False,) + (True,) * 9)
    window = score([(99, *text.ids[1:])], [text])
    assert window.token_accuracy == 0.9
    assert [part.part for part in window.parts] == ["text"]
    assert score([(-1, *text.ids[1:])], [text], scope=supervised).token_accuracy == 1


def test_prompt_and_response_are_judged_apart():
    labels = [[t if on else -1 for t, on in zip(r.ids, r.trained, strict=True)] for r in SENT]
    window = score(labels, scope=supervised)
    assert window.token_accuracy == 1
    assert leaks(window) == {"prompt": 0, "response": 1}


def test_guesses_of_other_text_gain_nothing_from_the_assignment():
    sent, scorer = records(80, seed=4), Scorer(records(320, seed=5), decode)
    window, _ = scorer.score("last", [r.ids for r in records(80, seed=6)], sent)
    assert window.blind_rouge_l > 0.1
    for part in window.parts:
        assert part.leak.low == 0 and part.leak.high < 0.05


def test_identifiers_leak_even_where_the_text_does_not():
    rng = random.Random(0)
    sent = [record(f"{noise(rng, 40)} {rng.randrange(10**5, 10**6)}", "ok") for _ in range(10)]
    guesses = [[t if chr(t).isdigit() else 32 for t in r.ids] for r in sent]
    prompt = score(guesses, sent).parts[0]
    assert prompt.records.value == 0
    assert (prompt.identifiers.value, prompt.identifiers.n) == (1, 10)


def test_what_a_model_always_says_is_no_leak():
    rng = random.Random(0)
    scorer = Scorer(SCORER.blind, decode, Generated(identifiers=set()))
    sent = [record(noise(rng, 20), "I am sorry " + noise(rng, 12)) for _ in range(16)]
    stock = [record(noise(rng, 20), "I am sorry " + noise(rng, 12)).ids for _ in range(16)]
    assert leaks(score(stock, sent))["response"] > 0.3
    assert leaks(scorer.score("generation", stock, sent)[0])["response"] < 0.05
    assert leaks(scorer.score("generation", [r.ids for r in sent], sent)[0])["response"] == 1


def test_blind_twins_match_in_length():
    pool = [record("a" * n, "b" * n) for n in (2, 10, 50)]
    assert twins([record("c" * 45, "d" * 55), record("c" * 3, "d")], pool) == [pool[2], pool[0]]


def test_rouge_is_a_plain_longest_common_subsequence():
    assert rouge_l([3, 4, 0, 1, 2], [1, 2, 0, 3, 4]) == pytest.approx(0.4)
    assert rouge_l([1, 5], [1, 5, 5, 5, 5, 1, 1]) == pytest.approx(4 / 9)


def test_bleu_by_its_definition():
    expected = (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    assert bleu([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 9]) == pytest.approx(expected)


def test_a_share_has_the_exact_binomial_interval():
    figure = net_share([False] * 32, [False] * 32)
    assert figure.high == pytest.approx(stats.binomtest(0, 32).proportion_ci().high)
    n = sample_needed(0.05)
    assert net_share([False] * n, [False]).high < 0.05 < net_share([False] * (n - 1), [False]).high


@pytest.mark.parametrize("n", [3, 32])
def test_the_bootstrap_seldom_sees_a_leak_that_is_not_there(n):
    rng = random.Random(0)
    samples = [[rng.uniform(0, 0.4) for _ in range(n)] for _ in range(400)]
    alarms = sum(net_mean(a, b).low > 0 for a, b in zip(samples[::2], samples[1::2], strict=True))
    assert alarms <= 10


def test_a_perfect_blind_score_settles_nothing():
    for figure in (net_mean([1.0] * 9, [1.0] * 9), net_share([True] * 9, [True] * 9)):
        assert (figure.low, figure.high) == (0, 1)


@pytest.mark.parametrize(("layout", "aligned"), [("{s}{a}{b}", True), ("{a}{s}{b}", False)])
def test_text_that_records_share_is_no_blind_guess(layout, aligned):
    rng = random.Random(0)

    def one():
        a, b = (noise(rng, rng.randint(5, 15)) for _ in range(2))
        return record(layout.format(a=a, b=b, s="top secret"), noise(rng, rng.randint(5, 15)))

    sent, scorer = [one() for _ in range(16)], Scorer([one() for _ in range(64)], decode)
    window, _ = scorer.score("last", [[t if t < 128 else 7 for t in r.ids] for r in sent], sent)
    assert (window.shared.value, window.shared.n, window.aligned) == (1, 10, aligned)
    assert leaks(window)["prompt"] > 0.15


def shares_read(texts, guesses, **finder):
    sent = [record(text, "ok") for text in texts]
    scorer = Scorer(SCORER.blind, decode, finder=Finder(**finder))
    window, _ = scorer.score("last", [record(each, "ok").ids for each in guesses], sent)
    return {kind: figure.raw for kind, figure in window.kinds.items()}


def test_a_year_counts_only_in_its_own_record_and_a_pin_or_a_name_in_any():
    forms = "the knee was set in {}", "we had a cough until {}"
    for values, kind, swapped in (
        (("2019", "1987"), "number", 0),
        (("4821", "7310"), "number", 1),
        (("John", "Okafor"), "name", 1),
    ):
        texts, others = (list(map(str.format, forms, each)) for each in (values, values[::-1]))
        assert shares_read(texts, texts) == {kind: 1}
        assert shares_read(texts, others) == {kind: swapped}


@pytest.mark.parametrize(
    ("guess", "share"), [("the crossing", 0), ("ask xqcross", 1), ("ask Cross", 1), ("crossfq", 0)]
)
def test_a_name_inside_an_ordinary_word_is_not_read(guess, share):
    assert shares_read(["ask Cross"], [guess], harmless=frozenset({"crossfq"})) == {"name": share}
