"""Choose a cut and a protection: screen many, then audit the best on records not yet sent."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from splitward.auditing.audit import publish
from splitward.auditing.bench import Bench, Source
from splitward.auditing.choosing import Design, default_attacks
from splitward.auditing.estimates import Estimate, estimate
from splitward.auditing.folder import Folder
from splitward.auditing.options import AuditOptions, PlanOptions, SharedOptions
from splitward.auditing.progress import Progress, silent
from splitward.auditing.runners import runner_for
from splitward.auditing.searching import Screened, Search, registered_ladders
from splitward.data.records import Columns
from splitward.errors import InputError
from splitward.offload.costs import MaskedCosts
from splitward.plan import Plan, file_digests, most_sharing, pinned, spec_in_full
from splitward.protections.stack import ProtectionSpecs, parse_protections
from splitward.report.format import Report
from splitward.report.wording import title
from splitward.settings import Cut, TrainSettings

SCREENING = {"sample": 8, "new_tokens": 8}
SCREENING_STEPS = 10
SEARCH_SHARE = 0.5
"""Of the time allowed. The rest is for confirming."""


@dataclass(frozen=True)
class Planned:
    plan: Plan | None
    """None if nothing both kept within the budget and beat the untuned model."""
    search: Report
    confirmation: Report | None
    pointless: list[str]
    """Trials that held on what they cover, but whose model was no better than the untuned one."""
    untried: list[str]
    estimate: Estimate
    """For the plan or, with none, for an unprotected split at the first cut."""
    two_servers: str
    """When `masked` would pay on this machine."""


def plan(
    data: Path | str | None,
    out: Path | str,
    *,
    settings: TrainSettings = TrainSettings(),
    options: PlanOptions = PlanOptions(),
    cuts: Sequence[Cut] = (),
    protect: Sequence[str] = (),
    columns: Columns = Columns(),
    aux: Path | str | None = None,
    progress: Progress = silent,
) -> Planned:
    """Writes `out/search`, `out/confirmation` if anything held, and `out/plan.json` if it passed.

    With `protect`, only those SPECs are tried.
    """
    started, allowed = time.monotonic(), 60 * options.minutes
    source, out = Source.of(data, columns, aux), Path(out)
    target = out / "plan.json"
    settings = settings.model_copy(update={"freeze_head": True})
    ladders = [[parse_protections(text)] for text in protect] or registered_ladders(options.guard)
    # Anything else under that name is not ours to replace.
    earlier = Plan.load(target) if target.exists() else None
    judging = options.model_dump(include={"max_leak", *SharedOptions.model_fields})

    short = settings.model_copy(update={"steps": SCREENING_STEPS, "epochs": 1.0})
    with Bench(source, short, AuditOptions.model_validate(judging | SCREENING)) as bench:
        if bench.checkpoint.is_encoder:
            raise InputError("`train` takes no encoder, so there is no run to plan; use `audit`")
        cuts = list(dict.fromkeys(cuts or _usual_cuts(bench.checkpoint.blocks)))
        for cut in cuts:
            bench.check(cut, ())
        for ladder in ladders if protect else ():
            bench.check(cuts[0], ladder[0])
        folder, began = Folder(out / "search"), time.perf_counter()
        with runner_for(bench, progress) as runner:
            summary = bench.data_summary()
            with folder.claimed("search", []):
                search = Search(bench, runner, folder, started + SEARCH_SHARE * allowed)
                for cut in cuts:
                    search.explore(cut, ladders)
                report = publish(
                    bench, summary, [s.finished for s in search.screened], folder, began
                )
        used = {item.record for item in (*bench.draw.train, *bench.draw.held_out)}
        cost = estimate(bench, cuts[0], report.trials[0])
        two_servers = _two_servers(bench)

    held = search.candidates()
    pointless = [
        title(each.finished.trial) for each in search.screened if each.holds and not each.useful
    ]
    untried = [title(design.blank()) for design in search.untried]
    planned = Planned(None, report, None, pointless, untried, cost, two_servers)
    thorough = AuditOptions.model_validate(judging | {"sample": options.sample, "thorough": True})
    with Bench(source, settings, thorough, avoid=used) as bench:
        waiting = [each for each in held if each.useful]
        while waiting:
            began = time.monotonic()
            planned = _confirm(bench, waiting.pop(0), planned, out / "confirmation", progress)
            if planned.plan or 2 * time.monotonic() - began > started + allowed:
                break
    if found := planned.plan:
        if earlier and earlier.data == found.data:
            # A server keeps what the earlier plan let through, so its account goes on.
            found = found.model_copy(update={"id": earlier.id})
        found.save(target)
        return replace(planned, plan=found)
    # An earlier plan must not pass for the answer to this search.
    target.unlink(missing_ok=True)
    return replace(planned, untried=[*(title(each.finished.trial) for each in waiting), *untried])


def _two_servers(bench: Bench) -> str:
    try:
        return MaskedCosts.of(bench.checkpoint, bench.compute).advice()
    except InputError as error:
        return f"Not with this model, though: {error}"


def _usual_cuts(blocks: int) -> list[Cut]:
    """The default cut and, time allowing, one that keeps half the blocks."""
    return [Cut.default(blocks), Cut(head=max(1, blocks // 4), tail=max(1, blocks // 4))]


def _audit(
    bench: Bench, cut: Cut, specs: ProtectionSpecs, folder: Folder, progress: Progress
) -> Report:
    """The candidate goes first, so that only the attacks that it outlasts need a control."""
    started = time.perf_counter()
    design = Design(cut, specs, default_attacks(specs, thorough=True), stop_at_leak=True)
    names = [Design(cut, (), ()).name(1), design.name(2)]
    with runner_for(bench, progress) as runner, folder.claimed("confirmation", names):
        ((_, tried),) = runner.run([(design, folder.new_transcript(names[1]))])
        counted = {each.name for each in tried.trial.attacks if not each.spot_check}
        attacks = [attack for attack in design.attacks if str(attack) in counted]
        ((_, control),) = runner.run([(Design(cut, (), attacks), folder.new_transcript(names[0]))])
        return publish(bench, bench.data_summary(), [control, tried], folder, started)


def _confirm(
    bench: Bench, candidate: Screened, planned: Planned, out: Path, progress: Progress
) -> Planned:
    cut, specs = candidate.design.cut, candidate.design.protections
    files = file_digests(specs)
    report = _audit(bench, cut, specs, Folder(out), progress)
    trial = report.trials[1]
    planned = replace(planned, confirmation=report)
    if trial.verdict not in ("resisted", "proven"):
        return planned
    if trial.task.beats_untuned is False:
        return replace(planned, pointless=[*planned.pointless, title(trial)])
    sent = (item.example for item in (*bench.draw.train, *bench.draw.held_out))
    by_noise = report.guards == "text" and trial.verdict == "resisted"
    confirmed = Plan(
        model=bench.settings.model,
        revision=report.setup.revision,
        cut=cut,
        protect=spec_in_full(specs),
        data=report.data.fingerprint,
        repeats=report.data.repeats,
        guards=report.guards,
        budget=report.budget,
        verdict=trial.verdict,
        assumption=trial.assumption,
        settings=pinned(bench.settings, bench.compute.dtype_name, bench.checkpoint.max_positions),
        files=files,
        sharing=most_sharing(sent) if by_noise else None,
    )
    return replace(planned, plan=confirmed, estimate=estimate(bench, cut, trial))
