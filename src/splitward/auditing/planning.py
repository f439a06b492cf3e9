"""Choose a cut and a protection: screen many, then audit the best on records not yet sent."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from splitward.auditing.audit import Runner, check_trials, open_runner, publish
from splitward.auditing.config import (
    AuditConfig,
    TrialSpec,
    configure,
    default_attacks,
)
from splitward.auditing.folder import AuditFolder
from splitward.auditing.options import AuditOptions, PlanOptions, Progress, SharedOptions, silent
from splitward.auditing.record import ChildServers
from splitward.auditing.sample import Sample, draw_sample, open_source
from splitward.auditing.screening import Screening, registered_ladders
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.model.checkpoint import open_checkpoint
from splitward.plan_file import Plan, file_digests, most_sharing, pin_settings, spec_in_full
from splitward.protections.stack import (
    StackChoice,
    parse_protections,
)
from splitward.report.format import Report
from splitward.settings import Cut, TrainSettings

SCREENING = {"sample": 8, "new_tokens": 8}
SCREENING_STEPS = 10
SEARCH_SHARE = 0.5
"""Of the time allowed. The rest is for confirming."""


@dataclass(frozen=True)
class Planned:
    """What `plan` found, and the evidence for it."""

    plan: Plan | None
    """None if nothing both kept within the budget and beat the untuned model."""
    search: Report
    confirmation: Report | None
    pointless: list[str]
    """Trials that held on what they cover, but whose model was no better than the untuned one."""
    untried: list[str]
    needs_trust: bool = False
    """Whether a run under the plan must also be given --trust-server."""


def plan(
    data: Path | str | None,
    out: Path | str,
    *,
    settings: TrainSettings = TrainSettings(),
    options: PlanOptions = PlanOptions(),
    cuts: Sequence[Cut] = (),
    protect: Sequence[StackChoice] = (),
    columns: Columns = Columns(),
    aux: Path | str | None = None,
    progress: Progress = silent,
) -> Planned:
    """Find the cut and protection with the best model that keeps within the leak budget.

    It screens protections on a few records, then audits the best with every attack, on records that
    were not yet sent. The head is frozen throughout, as it is in a run under the plan.

    Args:
        data: The file of records. None is the built-in sample.
        out: The folder for `search/`, for `confirmation/` if anything held, and for `plan.json`
            if that passed. Give `plan.json` to `train`.
        settings: The model and how to train it. The plan covers only these settings.
        options: The leak budget, and how long to search.
        cuts: The cuts to try. By default, the usual one and one that keeps half the blocks.
        protect: The only SPECs to try. By default, each protection at its declared strengths.
        columns: The columns of `data` to read, where their names are unusual.
        aux: A file of public text like the data, which the attacker may learn from.
        progress: Called with a trial's title, its stage, and the steps done and due.

    Returns:
        The reports of both stages, and the plan, which is None if nothing passed.

    Raises:
        InputError: If a file, SPEC, cut or model cannot be used, the model is an encoder,
            `out` holds a `plan.json` that is no plan, or `minutes` is 0.

    Example:
        >>> planned = plan("notes.jsonl", "plan", options=PlanOptions(guard="identifiers"))
        >>> if planned.plan:
        ...     print(planned.plan.protect, planned.plan.cut)
    """
    if not options.minutes:
        raise InputError("a search needs some minutes; `compare_routes` gives the routes alone")
    started, allowed, out = time.monotonic(), 60 * options.minutes, Path(out)
    ladders = [[parse_protections(text)] for text in protect] or registered_ladders(options.guard)
    # Anything else under that name is not ours to replace.
    earlier = Plan.load(out / "plan.json") if (out / "plan.json").exists() else None
    source = open_source(data, columns, aux, options)
    quick, thorough = _configure_stages(settings, options)
    cuts = list(dict.fromkeys(cuts or _usual_cuts(quick.checkpoint.blocks)))
    for cut in cuts:
        quick.require_memory(cut)

    with ChildServers(quick, (ladder[0] for ladder in ladders)) as servers:
        sample = draw_sample(source, quick)
        check_trials((TrialSpec(cuts[0], each[0]) for each in ladders if protect), quick, sample)
        folder, began = AuditFolder(out / "search"), time.perf_counter()
        with open_runner(quick, sample, servers, progress) as run, folder.claim("search", []):
            screening = Screening(run, quick.options, folder, started + SEARCH_SHARE * allowed)
            for cut in cuts:
                screening.explore(cut, ladders)
            trials = [each.trial for each in screening.screened]
            report = publish(trials, quick, sample.summary, folder, began)
        pointless = [s.spec.title for s in screening.screened if s.holds and not s.useful]
        planned = Planned(None, report, None, pointless, [])

        if waiting := screening.candidates():
            fresh = draw_sample(source, thorough, avoid={item.record for item in sample.sent})
            folder = AuditFolder(out / "confirmation")
            with open_runner(thorough, fresh, servers, progress) as run:
                while waiting and not planned.plan:
                    began = time.monotonic()
                    planned = _confirm(waiting.pop(0), run, thorough, fresh, folder, planned)
                    if 2 * time.monotonic() - began > started + allowed:
                        break
    untried = [spec.title for spec in (*(() if planned.plan else waiting), *screening.untried)]
    return replace(planned, plan=_save(planned.plan, earlier, out / "plan.json"), untried=untried)


def _configure_stages(
    settings: TrainSettings, options: PlanOptions
) -> tuple[AuditConfig, AuditConfig]:
    """Configure the screening, and the audit that confirms."""
    checkpoint = open_checkpoint(settings.model)
    if checkpoint.is_encoder:
        raise InputError("`train` takes no encoder, so there is no run to plan; use `audit`")
    settings = settings.model_copy(update={"freeze_head": True})
    short = settings.model_copy(update={"steps": SCREENING_STEPS, "epochs": 1.0})
    common = options.model_dump(include={"max_leak", *SharedOptions.model_fields})
    quick = AuditOptions.model_validate(common | SCREENING)
    thorough = AuditOptions(**common, sample=options.sample, thorough=True)
    return configure(checkpoint, short, quick), configure(checkpoint, settings, thorough)


def _usual_cuts(blocks: int) -> list[Cut]:
    """The default cut and, time allowing, one that keeps half the blocks."""
    return [Cut.default(blocks), Cut(head=max(1, blocks // 4), tail=max(1, blocks // 4))]


def _confirm(
    candidate: TrialSpec,
    run: Runner,
    config: AuditConfig,
    sample: Sample,
    folder: AuditFolder,
    planned: Planned,
) -> Planned:
    """Audit a candidate with every attack, and make it the plan if it passes."""
    cut, protections = candidate.cut, candidate.protections
    files = file_digests(protections)
    report = _audit(candidate, run, config, sample, folder)
    trial = report.trials[1]
    planned = replace(planned, confirmation=report)
    if trial.verdict not in ("resisted", "proven"):
        return planned
    if trial.task.beats_untuned is False:
        return replace(planned, pointless=[*planned.pointless, candidate.title])
    by_attacks = report.guards == "text" and trial.verdict == "resisted"
    confirmed = Plan(
        model=config.settings.model,
        revision=report.setup.revision,
        cut=cut,
        protect=spec_in_full(protections),
        data=report.data.fingerprint,
        repeats=report.data.repeats,
        guards=report.guards,
        budget=report.budget,
        verdict=trial.verdict,
        assumption=trial.assumption,
        settings=pin_settings(
            config.settings, config.compute.dtype_name, config.checkpoint.max_positions
        ),
        files=files,
        sharing=most_sharing(item.example for item in sample.sent) if by_attacks else None,
    )
    steerable = any(each.method.changes_model for each in protections)
    needs_trust = steerable or report.guards == "identifiers"
    return replace(planned, plan=confirmed, needs_trust=needs_trust)


def _audit(
    candidate: TrialSpec, run: Runner, config: AuditConfig, sample: Sample, folder: AuditFolder
) -> Report:
    """The candidate goes first, so that only the attacks that it outlasts need a control."""
    started, cut = time.perf_counter(), candidate.cut
    attacks = default_attacks(candidate.protections, thorough=True)
    spec = TrialSpec(cut, candidate.protections, attacks, stop_at_leak=True)
    names = [TrialSpec(cut, ()).file_name(1), spec.file_name(2)]
    with folder.claim("confirmation", names):
        ((_, tried),) = run([(spec, folder.new_transcript(names[1]))])
        counted = {each.name for each in tried.scores.attacks if not each.spot_check}
        unprotected = TrialSpec(cut, (), [each for each in attacks if str(each) in counted])
        ((_, control),) = run([(unprotected, folder.new_transcript(names[0]))])
        return publish([control, tried], config, sample.summary, folder, started)


def _save(found: Plan | None, earlier: Plan | None, path: Path) -> Plan | None:
    if found is None:
        # An earlier plan must not pass for the answer to this search.
        path.unlink(missing_ok=True)
        return None
    if earlier and earlier.data == found.data:
        # A server keeps what the earlier plan let through, so its account goes on.
        found = found.model_copy(update={"id": earlier.id})
    found.save(path)
    return found
