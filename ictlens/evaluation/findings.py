"""What rows of results show, in words. A loss, or no gain, is said as plainly as a gain."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ictlens.core.resampling import FEWEST_IMAGES
from ictlens.evaluation.rows import BASELINES, Group, Row, comparable, lead_metric, method_label
from ictlens.tasks.metric import Metric

BETTER, WORSE = "better than", "worse than"
PLAIN = BASELINES["vs_plain"]

_MOST_NAMED = 3


def in_words(metric: Metric, low: float, high: float) -> str:
    """A difference whose interval runs from `low` to `high`."""
    if not (low > 0 or high < 0):
        return "not distinguishable from"
    if metric.better is None:
        return "above" if low > 0 else "below"
    return BETTER if (low > 0) == (metric.better == "higher") else WORSE


def standing(row: Row) -> dict[str, str]:
    """How a row's lead metric compares with each baseline that it has an interval against."""
    metric = lead_metric(row)
    return {
        baseline: in_words(metric, row[f"{gap}_low"], row[f"{gap}_high"])
        for suffix, baseline in BASELINES.items()
        if metric and f"{(gap := f'{metric.name}_{suffix}')}_low" in row
    }


def is_control(row: Row) -> bool:
    """Whether a row is there to compare others with."""
    return row["method"] in BASELINES.values() or bool(row.get("control"))


def is_tested(row: Row) -> bool:
    """Whether a row gets a verdict. Baselines, controls and the points of a sweep do not."""
    return not (is_control(row) or row.get("swept"))


def best_rows(rows: Iterable[Row]) -> list[Row]:
    """The rows that share the best value of their lead metric; none if it has no better side."""
    rows = list(rows)
    metric = lead_metric(rows[0]) if rows else None
    if not (metric and metric.better):
        return []
    rows = [row for row in rows if metric.name in row]
    best = (max if metric.better == "higher" else min)(row[metric.name] for row in rows)
    return [row for row in rows if row[metric.name] == best]


def points_of(group: Group) -> list[Row]:
    """A group's rows that are settings of a sweep."""
    return [row for row in group.rows if row.get("swept") and not is_control(row)]


def best_settings(rows: Iterable[Row]) -> list[str]:
    """For each benchmark that was swept, a sentence on its best setting, and on the photos that this was picked on."""
    sentences = []
    for group in comparable(rows):
        if best := best_rows(points := points_of(group)):
            row = best[0]
            if len(points) == 1:
                sentences.append(f"On {group.title}, the one setting tried is {row['method']}, {_scored(row, group)}.")
                continue
            tie = f" (tied with {len(best) - 1} more)" * (len(best) > 1)
            photos = f"these same {row['images']} photos" if row.get("images", 1) > 1 else "these same questions"
            sentences.append(
                f"On {group.title}, the best of {len(points)} settings is {row['method']}{tie}, {_scored(row, group)}; "
                f"it was picked on {photos}, which flatters it, so confirm it on others."
            )
    return sentences


def finding(groups: Sequence[Group]) -> str:
    """One sentence on whether any of these methods helped."""
    tested = [(group, own) for group in groups if (own := list(filter(is_tested, group.rows)))]
    judged = [(group, kept) for group, own in tested if (kept := list(filter(standing, own)))]
    if len(judged) == 1:
        return _on_one(*judged[0])
    if judged:
        return _on_several([row for _, own in judged for row in own], len(judged))
    if swept := [sentence for group in groups for sentence in best_settings(group.rows)]:
        return swept[0]
    scored = [(row, metric) for group in groups for row in group.rows if (metric := lead_metric(row)) and metric.better]
    if not scored:
        return "No scorer judges these replies, so read them side by side."
    if not tested:
        row, metric = scored[0]
        score = f"{method_label(row)} has {metric.label} {metric.format(row[metric.name])} on {row['benchmark']}"
        return f"No method was run beside the baselines; {score}."
    if all(row.get("images", 0) < FEWEST_IMAGES for row, _ in scored):
        return f"These scores cannot show whether a method helps, because that takes at least {FEWEST_IMAGES} photos."
    return "These scores cannot show whether a method helps, because none has an interval against a baseline."


def tally(rows: Iterable[Row]) -> str:
    """How one method's rows stand over their benchmarks, to follow its name; empty if none has an interval."""
    standings, gains, losses = list(map(standing, rows)), list[str](), list[str]()
    for baseline in BASELINES.values():
        if words := [each[baseline] for each in standings if baseline in each]:
            noun = "" if gains else " benchmark" + "s" * (len(words) > 1)
            gains.append(f"{baseline} on {words.count(BETTER)} of {len(words)}{noun}")
            losses += [f"{baseline} on {words.count(WORSE)}"] * (WORSE in words)
    parts = {"beats": gains, "loses to": losses}
    return ", but ".join(f"{verb} {' and '.join(each)}" for verb, each in parts.items() if each)


def _scored(row: Row, group: Group) -> str:
    """A row's lead metric beside the baselines'."""
    metric = lead_metric(row)
    assert metric
    scores = {each["method"]: metric.format(each[metric.name]) for each in group.rows if metric.name in each}
    named = {name: name + (f" ({scores[name]})" if name in scores else "") for name in BASELINES.values()}
    start = f"with {metric.label} {metric.format(row[metric.name])}"
    if claims := [f"{words} {named[baseline]}" for baseline, words in standing(row).items()]:
        return f"{start}, which is {' and '.join(claims)}"
    beside = " and ".join(text for name, text in named.items() if name in scores)
    return f"{start}, beside {beside}" if beside else start


def _on_one(group: Group, rows: Sequence[Row]) -> str:
    best = best_rows(rows)
    row = (best or rows)[0]
    rank = f"ties for the best of {len(rows)} methods" if len(best) > 1 else f"is the best of {len(rows)} methods"
    who = f"{row['method']} {rank}," if best and len(rows) > 1 else f"{row['method']} ends"
    if not any(BETTER in standing(each).values() for each in rows):
        who = f"no method beats a baseline: {who}"
    return f"On {group.title}, {who} {_scored(row, group)}{_losers(rows, row['method'], '')}."


def _on_several(rows: Sequence[Row], n_groups: int) -> str:
    by_method: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_method[row["method"]].append(row)
    wins = {name: _wins(own) for name, own in by_method.items()}
    leader = max(wins, key=lambda name: wins[name])
    if not any(BETTER in standing(row).values() for row in rows):
        return f"No method beats a baseline on any of the {n_groups} benchmarks{_losers(rows, None, ' on some')}."
    if len(wins) == 1:
        return f"Here {leader} {tally(rows)}."
    alone = list(wins.values()).count(wins[leader]) == 1
    who = f"{leader} wins most often: it" if alone else f"none wins more often than {leader}, which"
    return f"Of {len(wins)} methods, {who} {tally(by_method[leader])}{_losers(rows, leader, ' on some')}."


def _wins(rows: Sequence[Row]) -> tuple[int, int, int]:
    """How often a method beats all baselines, how often any, and how seldom it loses."""
    words = [list(standing(row).values()) for row in rows]
    everything = sum(set(each) == {BETTER} for each in words)
    return everything, sum(BETTER in each for each in words), -sum(WORSE in each for each in words)


def _losers(rows: Iterable[Row], besides: str | None, where: str) -> str:
    lost = (row["method"] for row in rows if standing(row).get(PLAIN) == WORSE and row["method"] != besides)
    names = list(dict.fromkeys(lost))
    who = f"{len(names)} methods" if len(names) > _MOST_NAMED else " and ".join(names)
    return f"; {who} {'are' if len(names) > 1 else 'is'} {WORSE} {PLAIN}{where}" if names else ""
