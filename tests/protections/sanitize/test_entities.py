"""The default detector: its rules with no model, a model of one's own, and the real model."""

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import BertConfig, BertForTokenClassification, PreTrainedTokenizerFast

from splitward.errors import InputError
from splitward.protections.sanitize.detection import Detector
from splitward.protections.sanitize.options import DetectorOptions, FieldText
from splitward.protections.sanitize.taggers import PERSON, Tagger

GERMAN = "Der Patient hat seit drei Tagen starke Schmerzen und kann nicht mehr schlafen. " * 2
CHINESE = "病人三天来一直头痛而且晚上不能入睡。" * 7


def marked(detector, *texts, field=""):
    """Each text, with <kind:value> for what is found in it."""
    results = []
    findings = detector.find_all([FieldText(text, field) for text in texts])
    for text, found in zip(texts, findings, strict=True):
        for start, end, kind, _ in reversed(found.identifiers):
            text = f"{text[:start]}<{kind}:{text[start:end]}>{text[end:]}"
        results.append(text)
    return results


def plain(expected):
    parts = [part.partition(":")[2].replace(">", "", 1) for part in expected.split("<")[1:]]
    return expected.split("<")[0] + "".join(parts)


@pytest.mark.parametrize(
    "expected",
    [
        "born on the <date:third of March nineteen eighty four>, seen <date:may 12th>",
        "since <date:March of ninety nine>, on <date:3/14>, on <date:Tuesday>, in <date:1987>",
        "at <date:1978-04-13 12:20:39>",
        "call <spoken:oh seven seven double one, two three four> now",
        "my pin is <spoken:four eight two>",
        "write to <spoken:jo dot lowe at gmail dot com>",
        "it is spelled <spoken:K O W A L>",
        "She is <age:ninety-two> years old, and her mother died at <age:101>.",
        "<age:94>F with a cough",
        '{"pin": <short:4821>, "dose": 500, "patientId": "<short:xk-22>", "age": <age:93>}',
        '{"lastName": "<name:Long>", "city": "<place:Bath>", "name": "get_weather"}',
        "plate <code:7ABC123>, device <code:00:1A:2B:3C:4D:5E>, serial number <short:PJN 601>",
        "plan <code:hp-448812>, from mid-<date:2019>, in <date:07/2007>",
        "password: <code:hunter2!> for @<code:maria_okafor>",
        "Surname: <name:Okafor>, seen by Dr. <name:van der Berg>",
        "<name:王伟> came with <name:محمد الأحمد> and <name:김민준>",
        "ask <name:patricia j. desrosiers>, <age:94>, about it",
        "He lives at <address:66 Heron Wharf, Apt. 4, Eastmere>.",
        "Mr. <name:Parkinson> has Wilson's disease, Crohn's and a Foley catheter.",
    ],
)
def test_words_and_labels_give_identifiers_away(expected):
    assert marked(Detector(names="lists"), plain(expected)) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "Take 50000 units weekly, 2000 mg daily, and one hundred twenty five mcg. WBC 12000.",
        "Pain 7/10, strength 5/5, pressure one twenty over eighty. You may take one or two.",
        "He takes Darvocet, Lortab and Allegra, and is allergic to Keflex.",
        "Gravida 2, Para 2. She is not sure that Allegra helps her Alzheimer dementia.",
        "PAST MEDICAL HISTORY: HTN, COPD. Review Of Systems: Noncontributory. 5 μg.",
        "She has MS. Pain is worse. Positive Babinski sign, and Bell's palsy.",
    ],
)
def test_doses_drugs_diagnoses_and_headings_stay(text):
    assert marked(Detector(names="lists"), text) == [text]


def test_a_column_is_known_by_its_name_or_by_its_values():
    detector, names = Detector(names="lists"), ["Patricia", "Maria", "Yusuf", "Ivan", "Naomi"]
    assert marked(detector, "stream", field="response") == ["stream"]
    assert marked(detector, "Stream", field="last_name") == ["<name:Stream>"]
    assert marked(detector, "4821", field="pin") == ["<short:4821>"]
    assert marked(detector, *names, "stream", field="response")[-1] == "<name:stream>"


@pytest.mark.parametrize(("text", "cause"), [(GERMAN, "'de'"), (CHINESE, "CJK")])
def test_another_language_stops_unless_it_is_rare_or_accepted(text, cause, caplog):
    with pytest.raises(InputError, match=f"not in English .*{cause}.*ner=MODEL"):
        Detector(names="lists").find(text)
    assert marked(Detector(names="lists", any_language=True), text) == [text]
    english = [f"The wound is healing well after {days} days." for days in range(60)]
    assert "<name:" in marked(Detector(names="lists"), text, *english)[0]
    assert "not in English" in caplog.text


@pytest.fixture(scope="module")
def own_model(tmp_path_factory):
    """A model with no blocks, which takes "kettle" for a person, and no other word."""
    folder = tmp_path_factory.mktemp("tagger")
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "kettle": 2}, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    sizes = {"hidden_size": 2, "num_attention_heads": 1, "intermediate_size": 1}
    labels = {0: "O", 1: "B-PER"}
    config = BertConfig(vocab_size=3, num_hidden_layers=1, id2label=labels, **sizes)
    model = BertForTokenClassification(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith("LayerNorm.weight"))
        model.bert.embeddings.word_embeddings.weight.copy_(torch.eye(2)[[0, 0, 1]])
        model.classifier.weight.copy_(9 * torch.eye(2))
    model.save_pretrained(folder)
    return str(folder)


def test_every_window_of_a_long_text_is_read(own_model):
    texts = ["so " * words + "Kettle" + " so" * 200 for words in (0, 127, 128, 1000)]
    for text, scores in zip(texts, Tagger(own_model).tag(texts), strict=True):
        start = text.index("Kettle")
        assert list((scores[:, PERSON] > 0.5).nonzero()[0]) == list(range(start, start + 6))


def test_a_users_own_model_decides_and_changes_the_fingerprint(own_model):
    detector = Detector.from_options(DetectorOptions(ner=own_model))
    assert marked(detector, "I saw Kettle and Teapot.") == ["I saw <name:Kettle> and Teapot."]
    assert detector.fingerprint != Detector.from_options(DetectorOptions()).fingerprint
    with pytest.raises(ValueError, match="uses no model"):
        DetectorOptions(ner=own_model, names="lists")


def test_a_model_that_cannot_find_names_stops_with_the_ways_on(tiny_folder, tmp_path):
    for folder in (tiny_folder, tmp_path):
        with pytest.raises(InputError, match=r"cannot be loaded: .*names=lists"):
            Detector(names="models", ner=str(folder)).find("I saw Okafor.")


def test_the_default_model_tells_people_from_words_and_drugs():
    expected = [
        "<name:Will> fell off his bike, and he will rest.",
        "tell <name:hope> that there is hope",
        "<name:JOHN SMITH> WAS ADMITTED WITH CHEST PAIN",
        "this is <name:maría josé de la cruz> calling",
        '{"to": "<name:grace>", "drug": "Vicodin"}',
        "Give <name:Tunde> aspirin and Percocet.",
        "Transferred from <organisation:Mercy General Hospital> to the Emergency Room.",
        "we moved to <address:forty two oak street> last year",
        "They often curl upward, <name:Tamsin>. Use a fresh one.",
        "Father died of an MI in the ED. HEENT: clear. Doctor: Nice. Where do you work?",
        "My son <name:ED> has HTN",
        "Ask Dr. <name:W>. about pt <name:Joan A>. today",
        "Sharp pain, brown stool, young adult, long history.",
    ]
    detector = Detector.from_options(DetectorOptions())
    assert marked(detector, *map(plain, expected)) == expected
