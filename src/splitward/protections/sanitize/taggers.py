"""Read texts with a pretrained model of named entities, on this machine."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import regex
from numpy.typing import NDArray

from splitward.errors import InputError, needs_extra
from splitward.model.folder import first_line, local_folder
from splitward.protections.sanitize.patterns import Places

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


DEFAULT_MODEL = "dslim/bert-base-NER-uncased@301540b48433e31000058882c971ddd7bc726547"
PERSON, PLACE, ORGANISATION, NUMBER, OTHER = range(5)
# What models call these. The first that is found in a label's name decides its column.
_LABELS = {
    ORGANISATION: "^org|company|hosp",
    NUMBER: "number|phone|secret|password|user|^id|mail|url|zip",
    PLACE: "^loc|gpe|address|city|street|county",
    PERSON: "^per|person|name|patient|staff|hcw|doctor",
    OTHER: "misc|norp",
}
_WINDOW, _OVERLAP = 128, 32
_BATCH_TOKENS = 2048
Scores = NDArray[np.float32]
"""[characters, 5]: the probability of PERSON, PLACE, ORGANISATION, NUMBER and OTHER."""


def _column(label: str) -> int | None:
    name = regex.sub(r"^[BIESLU]-", "", label).lower()
    return next((column for column, words in _LABELS.items() if regex.search(words, name)), None)


class Tagger:
    """A token classifier from the hub, as `name@revision`, or from a folder.

    It is loaded for each call of `tag` and then let go, so that training has all the memory.
    """

    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        self.name = name

    @property
    def revision(self) -> str:
        """What tells these weights from all others."""
        from splitward.model.checkpoint import open_checkpoint

        pinned = regex.search(r"@[0-9a-f]{40}$", self.name) and not local_folder(self.name)
        return self.name if pinned else open_checkpoint(self.name).revision

    def _load(self) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
        import torch
        from transformers import AutoModelForTokenClassification
        from transformers.utils import logging as reports

        from splitward.model.checkpoint import open_checkpoint

        verbosity = reports.get_verbosity()
        reports.disable_progress_bar()
        reports.set_verbosity_error()  # It would list the weights that it does not need.
        try:
            checkpoint = open_checkpoint(self.name)
            model, loading = AutoModelForTokenClassification.from_pretrained(
                checkpoint.weight_files[0].parent,
                dtype=torch.float32,
                experts_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            if loading["missing_keys"] or PERSON not in map(
                _column, model.config.id2label.values()
            ):
                raise ValueError("it was not trained to label people's names")
            return model.to("cuda" if torch.cuda.is_available() else "cpu"), checkpoint.tokenizer
        except Exception as error:  # The hub, safetensors and each model fail in their own ways.
            raise InputError(
                f"the model that finds names, {self.name.partition('@')[0]}, cannot be loaded: "
                f"{first_line(error)}. Give a copy's folder or another model with the option "
                "ner=MODEL, or accept more misses with names=lists, which needs no model"
            ) from None
        finally:
            reports.set_verbosity(verbosity)

    def unload(self) -> None:
        """Free the model's memory. It loads again if it is needed."""
        vars(self).pop("_loaded", None)

    def tag(self, texts: Sequence[str]) -> list[Scores]:
        """Score every character. A long text is read in windows that overlap."""
        import torch

        if not texts:
            return []
        model, tokenizer = self._load()
        scores = [np.zeros((len(text), len(_LABELS)), np.float32) for text in texts]
        labels = model.config.id2label or {}
        columns = [_column(labels[index]) for index in range(len(labels))]  # type: ignore[index]
        sums = np.array([[column == own for own in range(len(_LABELS))] for column in columns])
        windows = tokenizer(
            [regex.sub(r"\p{Cs}", " ", text) for text in texts],
            max_length=_WINDOW,
            stride=_OVERLAP,
            truncation=True,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        ids = windows["input_ids"]
        for batch in _batch_by_length(ids):
            inputs = tokenizer.pad({"input_ids": [ids[at] for at in batch]}, padding_side="right")
            with torch.inference_mode():
                logits = model(**inputs.convert_to_tensors("pt").to(model.device)).logits
            for at, tokens in zip(batch, logits.softmax(-1).cpu().numpy() @ sums, strict=True):
                own = scores[windows["overflow_to_sample_mapping"][at]]
                for (start, end), token in zip(windows["offset_mapping"][at], tokens, strict=False):
                    np.maximum(own[start:end], token, out=own[start:end])
        return scores


def _batch_by_length(sequences: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Group the indices of sequences so that at most an eighth of a batch is padding."""
    batch: list[int] = []
    for at in sorted(range(len(sequences)), key=lambda at: len(sequences[at])):
        length = len(sequences[at])
        if batch and (
            len(batch) * length > _BATCH_TOKENS or length > len(sequences[batch[0]]) * 8 / 7
        ):
            yield batch
            batch = []
        batch.append(at)
    yield batch


class Presidio:
    """People, places and organisations, as Presidio finds them with an installed spaCy model."""

    _ENTITIES = ("PERSON", "LOCATION", "ORGANIZATION")
    _LONGEST = 100_000  # spaCy's memory grows with the length of a text

    def __init__(self, model: str) -> None:
        with needs_extra("presidio", "Presidio"):
            import spacy
            from presidio_analyzer.nlp_engine import SpacyNlpEngine
            from presidio_analyzer.predefined_recognizers import SpacyRecognizer
        try:
            # Loaded here, since Presidio itself would fetch and install a model that is missing.
            pipeline = spacy.load(model, exclude=["parser"])
        except OSError:
            raise InputError(
                f"there is no spaCy model {model!r}: python -m spacy download en_core_web_lg"
            ) from None
        self._language = str(pipeline.lang)
        self._engine = SpacyNlpEngine()
        cast(Any, self._engine).nlp = {self._language: pipeline}
        self._recogniser = SpacyRecognizer(self._language, list(self._ENTITIES))

    def find(self, text: str) -> Places:
        for start in range(0, len(text), self._LONGEST):
            piece = text[start : start + self._LONGEST + 200]
            artifacts = self._engine.process_text(piece, self._language)
            for found in self._recogniser.analyze(piece, list(self._ENTITIES), artifacts):
                yield start + found.start, start + found.end
