"""A trained model as stock tools load it, with all that they need to prompt and stop it."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from transformers import GenerationConfig

from splitward.client.run_folder import RunDescription, RunFolder, model_weights
from splitward.data.encoding import encode_prompt, stop_ids
from splitward.data.records import Columns
from splitward.data.template import Template
from splitward.errors import InputError
from splitward.files import draft_dir, hold_empty_folder, private_dir, sync_private, write_private
from splitward.model.checkpoint import Checkpoint
from splitward.model.folder import read_object
from splitward.model.saving import (
    MergedWeights,
    exported_files,
    save_adapter,
    save_merged,
    save_whole,
)
from splitward.model.skeleton import Skeleton
from splitward.protections.mixins import TextMixin
from splitward.protections.stack import Plugins, ProtectionSpecs, parse_protections
from splitward.report.pages import environment
from splitward.settings import AdapterSettings
from splitward.storage import Ledger

log = logging.getLogger(__name__)

_CARD, _MARK = "README.md", "\ue000"
_NOTABLE_ROUNDING = 0.05


def export(
    run: Path | str,
    out: Path | str,
    *,
    merged: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    plugins: Plugins = (),
    model: Path | str | None = None,
) -> Path:
    """Write a run's adapter or merged weights, with tokenizer, chat template, stops and a card.

    Args:
        run: The folder that `train` wrote.
        out: A new or empty folder. Its files are owner-only, since a model can repeat its data.
        merged: Write a whole model that needs no PEFT, a tensor at a time. A full fine-tune is
            always written so.
        dtype: Of a whole model's weights. By default float32, which keeps all that was learned.
        plugins: The classes that were passed to `train`, if any.
        model: Where the run's base model is now, if it has moved.

    Returns:
        The folder `out`.

    Raises:
        InputError: If `out` holds anything, the run is damaged or has no checkpoint, the model is
            another, or a protection trained layers of its own, which no stock model has.

    Example:
        >>> folder = splitward.export("run", "deployed", merged=True)
        >>> model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    """
    folder, out = RunFolder(run), Path(out)
    stored = folder.run()
    specs, tuning = parse_protections(stored.protect, plugins), stored.settings.tuning
    if layered := [spec.method.name for spec in specs if spec.method.changes_model]:
        raise InputError(
            f"{layered[0]} trained layers of its own, which no stock model has, so an export "
            "would not be the trained model. Answer with `splitward generate`"
        )
    merged |= tuning.full
    if dtype and not (merged and dtype in ("float32", "bfloat16", "float16")):
        raise InputError("--dtype is for --merged weights: float32, bfloat16 or float16")
    weights, checkpoint = model_weights(folder.trained()), folder.base_model(model)
    if not (folder.path / "result.json").exists():
        log.warning("%s has not finished, so this is the model as far as it got", run)
    with hold_empty_folder(out), draft_dir(out) as place:
        if merged:
            whole = MergedWeights(checkpoint, torch.device("cpu"), weights, tuning)
            rounding = save_merged(whole, place, getattr(torch, dtype or "float32"))
            if rounding > _NOTABLE_ROUNDING:
                log.warning(
                    "rounding the merged weights made an error %.0f%% as large as all that "
                    "training changed, so some answers will differ; --dtype float32 avoids that",
                    100 * rounding,
                )
        else:
            save_adapter(Skeleton(checkpoint), tuning, weights, place)
        _save_prompting(checkpoint, stored, place)
        write_private(place / _CARD, _card(checkpoint, stored, specs, whole=merged))
        for file in filter(Path.is_file, place.rglob("*")):
            sync_private(file)
        # Nothing loads without its configuration, so that comes last.
        for file in sorted(place.iterdir(), key=lambda file: file.name.endswith("config.json")):
            file.rename(out / file.name)
    if rewriting := [spec.method.name for spec in specs if issubclass(spec.method, TextMixin)]:
        log.warning(
            "under %s the model learned stand-ins, not the true values, and stock tools neither "
            "make nor restore them. Only `splitward generate` does, with the run's folder, which "
            "holds the key and the table of stand-ins: keep it, and keep it private",
            rewriting[0],
        )
    return out


def save_trained(
    checkpoint: Checkpoint,
    tuning: AdapterSettings,
    weights: Mapping[str, Tensor],
    folder: Path | str,
    writer: str = "run",
    run: RunDescription | None = None,
    specs: ProtectionSpecs = (),
) -> Path:
    """Write trained `weights` to `folder/adapter`, or after full fine-tuning `folder/model`.

    Only what the same kind of `writer` put there is replaced.
    """
    folder, (tensors, _) = Path(folder), exported_files(tuning)
    target = folder / tensors.parent
    if target.resolve() == checkpoint.folder.resolve():
        raise InputError(f"{target} is the base model, which would be lost; choose another folder")
    skeleton = Skeleton(checkpoint)
    with draft_dir(private_dir(folder)) as place:
        if tuning.full:
            save_whole(skeleton, weights, place)
        else:
            save_adapter(skeleton, tuning, weights, place)
        _save_prompting(checkpoint, run, place)
        files = (file for file in sorted(place.rglob("*")) if file.is_file())
        named = {(tensors.parent / f.relative_to(place)).as_posix(): sync_private(f) for f in files}
        Ledger(folder, writer).put(named)
    # The card is the user's to edit, so no ledger vouches for it, and it is never replaced.
    if not (card := target / _CARD).exists() and not card.is_symlink():
        write_private(card, _card(checkpoint, run, specs, whole=tuning.full))
    return target


def _save_prompting(checkpoint: Checkpoint, run: RunDescription | None, place: Path) -> None:
    """Save the tokenizer, with the chat template and the stop tokens of training."""
    tokenizer, template = checkpoint.tokenizer, Template(checkpoint.tokenizer)
    tokenizer.save_pretrained(place)
    for path in checkpoint.folder.glob("tokenizer*.model"):  # llama.cpp's converter reads these.
        shutil.copyfile(path, place / path.name)
    columns, source, end = run.columns if run else Columns(), "", template.eos
    if not (run and run.plain):
        source, end = _prelude(template, columns) + _completed(template), template.stop
        (place / "chat_template.jinja").write_text(source, "utf-8")
        if not _prompts_alike(template, columns, source):
            log.warning(
                "with this model's chat template, stock tools will not put a prompt quite as "
                "training did; `splitward preview` shows how that was"
            )
    if columns.template:
        (place / "prompt_template.txt").write_text(columns.template, "utf-8")
    # Some tools stop only on the tokenizer's own end token.
    if end not in {template.eos, *template.declared_stops} and "eos_token" not in source:
        settings = read_object(path := place / "tokenizer_config.json") | {"eos_token": end}
        path.write_text(json.dumps(settings, indent=2))
    ending = tokenizer.convert_tokens_to_ids(end)
    stops = sorted(stop_ids(tokenizer), key=lambda token: (token != ending, token))
    padding = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    # The base's own sampling defaults are left out, so that stock tools are greedy too.
    GenerationConfig(
        bos_token_id=tokenizer.bos_token_id, eos_token_id=stops, pad_token_id=padding
    ).save_pretrained(place)


def _completed(template: Template) -> str:
    """The chat template, with the start token and the answer's header where training added them."""
    source, tokenizer = template.source, template.tokenizer
    if not tokenizer.chat_template and template.bos:
        source = "{{ bos_token }}" + source
    if header := template.header:
        # An answer's first token may take in the header's last space.
        if not str(tokenizer.decode(list(encode_prompt("a", tokenizer).ids))).endswith(header[-1]):
            header = header.rstrip()
        # Jinja drops one line break at the end of a template.
        source = (
            source.removesuffix("\n")
            + f"{{{{ {_quoted(header)} if add_generation_prompt else '' }}}}"
        )
    return source


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _prelude(template: Template, columns: Columns) -> str:
    """Jinja that puts the run's prompt template and system message into `messages`."""
    lines = []
    if len(columns.placeholders) == 1:
        pieces = list(map(_quoted, columns.fill({columns.placeholders[0]: _MARK}).split(_MARK)))
        filled = f"m.content.startswith({pieces[0]}) and m.content.endswith({pieces[-1]})"
        lines += [
            "set filled = namespace(messages=[])",
            "for m in messages",
            f"if m.role == 'user' and m.content is string and not ({filled})",
            f"set m = {{'role': 'user', 'content': {' + m.content + '.join(pieces)}}}",
            "endif",
            "set filled.messages = filled.messages + [m]",
            "endfor",
            "set messages = filled.messages",
        ]
    if columns.system:
        first = f"[{{'role': 'system', 'content': {_quoted(columns.system)}}}] + messages"
        if not template.has_system:
            content = _quoted(f"{columns.system}\n\n") + " + messages[0].content"
            first = f"[{{'role': 'user', 'content': {content}}}] + messages[1:]"
        lines += ["if messages[0].role != 'system'", f"set messages = {first}", "endif"]
    # Jinja drops the line break after a tag, so the template's own first line is kept as it is.
    return "".join(f"{{%- {line} %}}\n" for line in lines)


def _prompts_alike(template: Template, columns: Columns, source: str) -> bool:
    """Whether stock Transformers makes the tokens of training with the exported template."""
    tokenizer, question = template.tokenizer, "Is it open?"
    try:
        stock = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], chat_template=source,
            add_generation_prompt=True, return_dict=False,
        )  # fmt: skip
        return stock == list(encode_prompt(columns.prompt_record(question), tokenizer).ids)
    except Exception:  # A template is a program. Its failure must not cost a run its weights.
        return False


def _card(
    checkpoint: Checkpoint, run: RunDescription | None, specs: ProtectionSpecs, *, whole: bool
) -> bytes:
    """The model card. It is given no text of the user's, no path and no protection's options."""
    methods = [spec.method for spec in specs]
    public = {"epochs", "steps", "lr", "batch_size", "accumulate", "max_tokens", "full", "quantize"}
    if run and not run.settings.full:
        public |= {"rank", "alpha"}
    if run and run.settings.steps:
        public -= {"epochs"}
    card = environment().get_template("card.md")
    return card.render(
        base=checkpoint.name if checkpoint.commit else None,
        commit=checkpoint.commit,
        family=checkpoint.config.model_type,
        whole=whole,
        settings=run.settings.model_dump(include=public, exclude_none=True) if run else {},
        plain=bool(run and run.plain),
        system=bool(run and run.columns.system),
        placeholders=len(run.columns.placeholders) if run else 0,
        protections=[method.name for method in methods],
        layered=any(method.changes_model for method in methods),
        rewritten=any(issubclass(method, TextMixin) for method in methods),
    ).encode()
