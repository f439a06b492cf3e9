"""The commands that look at a data file before anything is sent: preview and identifiers."""

import json
import os
import sys
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from splitward.cli.console import Console
from splitward.cli.options import AsJson, OptionalData, check_flags, column_flags, flags_from
from splitward.data.reading import read_records, sample_path
from splitward.data.records import Columns, Record
from splitward.errors import InputError
from splitward.files import write_private
from splitward.protections.sanitize.corrections import ReplacementOptions, add_corrections
from splitward.settings import DEFAULT_MODEL, Cut
from splitward.terminal import escape_controls, plural

if TYPE_CHECKING:
    from splitward.model.checkpoint import Checkpoint

_SHOWN_BY_DEFAULT, _PAGE = 5, Path("identifiers.html")


@column_flags
def preview_command(
    columns: Columns,
    data: OptionalData = None,
    model: Annotated[str, typer.Option(help="The model whose tokenizer to use.")] = DEFAULT_MODEL,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=2, help="Longer records are shortened. By default, as `train` chooses."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Read and show only this many records.")
    ] = None,
    protect: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Show the text as this protection sends it.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help='A line {"text", "trained"} for every example.')
    ] = False,
) -> None:
    """Show what the model sees of each record, and the part that it is trained on."""

    from splitward.data.encoding import encode_whole
    from splitward.data.example import Part, decode_passages

    path = data or sample_path()
    check_flags(data=[path], columns=columns, model=model, protect=[protect])

    from splitward.model.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(model)
    tokenizer, positions = checkpoint.tokenizer, checkpoint.max_positions
    records: Iterable[Record] = islice(read_records(path, columns), limit)
    if protect:
        records = _rewrite(list(records), protect, checkpoint)
    encoded = encode_whole(records, tokenizer, positions, max_tokens)
    if as_json:
        for example in encoded.examples:
            pieces = decode_passages(example, tokenizer)
            text = "".join(piece.text for piece in pieces)
            trained = "".join(piece.text for piece in pieces if piece.trained)
            print(json.dumps({"text": text, "trained": trained}))
    else:
        console = Console(soft_wrap=True)
        shown = encoded.examples[: limit or _SHOWN_BY_DEFAULT]
        for source, example in zip(encoded.sources, shown, strict=False):
            title = f"Record {source + 1}: {len(example)} tokens, {sum(example.trained)} trained"
            console.print(Text(title, "bold"))
            for piece in decode_passages(example, tokenizer):
                style = "green" if piece.trained else "dim" if piece.part is Part.TEMPLATE else ""
                console.print(Text(escape_controls(piece.text), style), end="")
            console.print("\n")
        if console.color_system:
            key = "[green]Green[/] is trained; [dim]grey[/] is the model's template."
            console.print(Text.from_markup(key))
    divided = f" as {len(encoded.examples):,} examples" if encoded.most_examples > 1 else ""
    print(
        f"Records: {encoded.records:,} kept{divided}, {encoded.truncated:,} of them truncated to "
        f"{encoded.max_tokens} tokens; {encoded.dropped:,} dropped.",
        *(f"Warning: {warning}." for warning in encoded.warnings(positions)),
        sep="\n",
        file=sys.stderr,
    )


def _rewrite(records: list[Record], protect: str, checkpoint: "Checkpoint") -> list[Record]:
    """Rewrite records as a run would, under a key that is then thrown away."""
    from splitward.model.compute import Compute
    from splitward.protections.base import RunContext
    from splitward.protections.mixins import TextMixin
    from splitward.protections.stack import Stack, parse_protections
    from splitward.secret import Secret

    specs = [spec for spec in parse_protections(protect) if issubclass(spec.method, TextMixin)]
    cut, compute = Cut.default(checkpoint.blocks), Compute.choose("cpu", "float32")
    stack = Stack(specs, RunContext(checkpoint, cut, compute, Secret.fresh()))
    stack.survey(lambda: records)
    note = "A run draws its own key, and so other stand-ins in the same places."
    print(note if specs else "This protection changes no text.", file=sys.stderr)
    return [stack.rewrite_record(record, number) for number, record in enumerate(records)]


@flags_from(ReplacementOptions, "options", "Detection")
@column_flags
def identifiers_command(
    columns: Columns,
    options: ReplacementOptions,
    data: OptionalData = None,
    out: Annotated[Path, typer.Option(help="The owner-only page to write.")] = _PAGE,
    replace: Annotated[
        list[str] | None, typer.Option(help="Add this to --corrections, to replace. It repeats.")
    ] = None,
    keep_word: Annotated[
        list[str] | None, typer.Option(help="Add this to --corrections, to keep. It repeats.")
    ] = None,
    missed: Annotated[
        Path | None, typer.Option(help="Write the suspected misses to this new, owner-only file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what `sanitize` replaces in a file and what it may miss, and take corrections."""
    folders = [path.parent for path in (missed, out, options.corrections) if path]
    check_flags(data=[data], columns=columns, inputs=[options.terms, options.keep_terms, *folders])
    if (replace or keep_word) and not options.corrections:
        raise InputError("--replace and --keep-word need a file to go in: --corrections FILE")
    if missed and os.path.lexists(missed):
        raise InputError(f"{missed} exists; give --missed a new file, so that no list is lost")
    written = [path.resolve() for path in (missed, out, options.corrections) if path]
    if len(set(written)) < len(written):
        raise InputError("--out, --missed and --corrections must be different files")

    from splitward.cli.review import require_page_free, review_records, write_page
    from splitward.protections.sanitize.marking import Marker

    require_page_free(out)
    if options.corrections and (replace or keep_word):
        add_corrections(options.corrections, replace or (), keep_word or ())
    read = partial(read_records, data or sample_path(), columns)
    review = review_records(read, Marker.from_options(options))
    write_page(review, out)
    if missed:
        lines = "".join(f"{suspect}\n" for suspect, _ in review.missed.most_common())
        write_private(missed, lines.encode())
    if as_json:
        counts = {
            name: getattr(review, name) for name in ("records", "records_with_misses", "found")
        }
        print(
            json.dumps({"format": 1, **counts, "missed": review.missed.total(), "page": str(out)})
        )
        return
    found = plural(review.found.total(), "identifier")
    print(f"Found {found} in {plural(review.records, 'record')}.")
    for kind, count in review.found.most_common():
        print(f"  {kind:<13}{count:>9,}")
    print(
        f"A second, looser search suspects {review.missed.total():,} more, in "
        f"{plural(review.records_with_misses, 'record')}. What is not found is sent as it is.",
        escape_controls(f"Review both in {out}, which is as private as the data."),
        sep="\n",
    )
    if missed:
        print(escape_controls(f"The suspects are listed in {missed}."))
    if options.corrections:
        spec = f"sanitize:corrections={options.corrections}"
        print(escape_controls(f"To use your corrections, give --protect {spec}"))
