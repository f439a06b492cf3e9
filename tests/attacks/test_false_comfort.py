"""Three ways in which a protection could look stronger than it is."""

import torch
from offload_rigs import record_offload
from rigs import new_session
from tiny import random_examples, save_model

from splitward.attacks.knowledge import Knowledge
from splitward.attacks.recovery import REGISTRY, run_attack
from splitward.attacks.schemes.spanning import TokenRows
from splitward.attacks.view import open_view
from splitward.auditing.config import default_attacks
from splitward.data.batches import pack
from splitward.data.encoding import encode
from splitward.data.reading import read_records, sample_path
from splitward.methods import Channel
from splitward.model.checkpoint import open_checkpoint
from splitward.model.compute import Compute
from splitward.protections.base import Crossing
from splitward.protections.stack import parse_protections


def test_span_reads_on_past_a_common_token_that_ranks_last(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(str(save_model(tmp_path / "model", vocab_size=3400)))
    # More tokens than any shortlist holds.
    checkpoint.tokenizer.add_tokens([f"<{number}>" for number in range(3400 - 257)])
    (record,) = random_examples(1, shortest=12, longest=12)
    (transcript,), _ = record_offload(checkpoint, [record], tmp_path, "gelo", batch_size=1)
    ranked, common = TokenRows.ranked, record.ids[3]

    def ranking_it_last(*arguments, **options):
        order = ranked(*arguments, **options)
        return torch.cat([order[order != common], torch.tensor([common])])

    monkeypatch.setattr(TokenRows, "ranked", ranking_it_last)
    view = open_view(transcript, Knowledge(checkpoint, Compute.choose("cpu", "float32")))
    (guess,) = run_attack(REGISTRY.parse("span"), view, view.sequences).guesses.values()
    assert tuple(guess.ids.tolist()) == record.ids


def test_only_an_attack_that_refits_the_head_counts_against_nopeek_and_one_is_run():
    specs = parse_protections("nopeek")
    adapted = [
        attack.method.name
        for attack in default_attacks(specs)
        if attack.method.channel == Channel.FORWARD and attack.method.adapts_to(specs[0])
    ]
    assert "decipher" in adapted
    assert "decode" not in adapted


def test_dxps_default_changes_over_a_tenth_of_a_real_models_tokens(distilgpt2):
    (layer,) = new_session(distilgpt2, "dxp").protections
    examples = encode(list(read_records(sample_path()))[:6], distilgpt2.tokenizer, 64).examples
    batch = pack(list(examples), torch.device("cpu"))
    sent = layer.tokens(batch.ids, Crossing("train", "train", 0, 0, batch, batch.lengths))
    assert (sent != batch.ids).float().mean() > 0.1
