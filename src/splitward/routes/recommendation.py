"""What each route hides and assumes, and the rule that recommends one."""

from collections.abc import Sequence
from typing import Literal

from splitward.client.estimates.costs import Estimate
from splitward.plan_file import Guards
from splitward.settings import Strict

RouteName = Literal["home", "two-servers", "attested", "plan", "sanitize", "trusted"]

ROUTES: dict[RouteName, dict[str, str]] = {
    "home": {
        "title": "At home",
        "hides": "everything, since nothing is sent",
        "assumes": "nothing of anyone else",
    },
    "two-servers": {
        "title": "Two servers, with masked",
        "hides": "everything but volume and timing",
        "assumes": "two operators who do not collude, since together they can read the text",
    },
    "attested": {
        "title": "One attested server",
        "hides": "everything but sizes and timing",
        "assumes": "a confidential GPU, and trust in its makers and in your system image. It has "
        "not been tried on a real one",
    },
    "plan": {
        "title": "One server, under a plan",
        "hides": "what an audit's attacks could not read, which is no guarantee",
        "assumes": "a protection that resists; for the whole text, none is known to leave a "
        "useful model",
    },
    "sanitize": {
        "title": "One server, with sanitize",
        "hides": "the identifiers that it finds, and nothing else",
        "assumes": "that the server may read the rest, and each identifier that was missed",
    },
    "trusted": {
        "title": "One trusted server",
        "hides": "nothing",
        "assumes": "an operator whom you would give the file",
    },
}

_WORTH_A_SERVER = 2
"""How many times as fast a route must be, to be taken before a safer one that is too slow too."""


class Route(Strict):
    """One way to train.

    Attributes:
        name: "home", "two-servers", "attested", "plan", "sanitize" or "trusted".
        title: Its name in words.
        hides: What a server does not learn.
        assumes: What that rests on.
        estimate: Its hours, memory and traffic, or None if it cannot be run.
        obstacle: Why it cannot be run as things are, or None if it can.
        command: The command, for a POSIX shell. Words in capitals are yours to fill in.

    Example:
        >>> for route in splitward.compare_routes("notes.jsonl").routes:
        ...     print(route.title, route.obstacle or route.estimate.hours)
    """

    name: RouteName
    title: str
    hides: str
    assumes: str
    estimate: Estimate | None
    obstacle: str | None
    command: str


def recommend(
    routes: Sequence[Route], guard: Guards, max_hours: float, *, plan_hides: Guards = "text"
) -> tuple[RouteName | None, str]:
    """Choose the first route that hides what is guarded and is fast enough, and say why.

    The trusted server is never chosen, since it hides nothing.
    """
    order: list[RouteName] = ["home", "two-servers", "attested"]
    if guard == "identifiers":
        # These need only an ordinary server.
        order[2:2] = ["plan", "sanitize"]
    elif plan_hides == "text":
        order.append("plan")
    named = {route.name: route for route in routes}
    costs = {n: cost for n in order if (cost := named[n].estimate) and not named[n].obstacle}
    if not costs:
        return None, (
            f"No route that hides the {guard} can run here. Lower --max-tokens or --batch-size, "
            "or use a smaller model or a larger machine."
        )
    fastest = min(cost.hours for cost in costs.values())
    limit = max_hours if fastest <= max_hours else _WORTH_A_SERVER * fastest
    name = next(name for name, cost in costs.items() if cost.hours <= limit)
    reason = f"It hides {named[name].hides}, and takes about {costs[name].duration}."
    if name != "home":
        home = costs.get("home")
        why = f"takes about {home.duration}" if home else f"is ruled out: {named['home'].obstacle}"
        reason += f" Training at home {why}. This route assumes {named[name].assumes}."
    if fastest > max_hours:
        reason += (
            f" No route that hides the {guard} keeps within --max-hours {max_hours:g}, or is twice "
            "as fast as this one."
        )
    return name, reason
