"""The controls that stand beside a method. They follow from what it is, not from what it is called."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, cast

from ictlens.core.answers import Answer
from ictlens.evaluation.answer_file import NO_DIGEST
from ictlens.methods.baselines import best_bias
from ictlens.methods.choosing import Fit
from ictlens.methods.hooks import randomised
from ictlens.methods.method import Method
from ictlens.methods.registry import named

_FOLDS = 5
_RANDOM = "random-shift"


def with_controls(
    methods: Sequence[Method],
    steering: Fit | None,
    *,
    seed: int,
    stored: Mapping[str, str | None] = frozendict(),
    tiles: bool = False,
) -> list[Method]:
    """The methods, with plain decoding, the yes-bias, and for each shift a random one of the same norm.

    A method that looks closer at the photo also gets the same look at a random place, if it offers that; and the
    model's own tiling, if there are `tiles` to turn on.

    `stored` has the digest of each shift whose answers are in the folder already, so that none loses its name.
    """
    tested = [method for method in methods if not (method.control or method.is_plain)]
    if not tested:
        return list(methods)
    closer = [method for method in tested if getattr(method.decoders[0], "looks_closer", False)]
    added = [named("plain"), *methods, named("yes-bias", steering=steering), *[named("tiled")] * bool(closer and tiles)]
    added += [_at_random(method, seed) for method in closer if hasattr(method.decoders[0], "at_random")]
    # The user's own "plain" or "yes-bias" takes the place of ours.
    lineup = {method.name.lower(): method for method in added} | {method.name.lower(): method for method in methods}
    controlled = {getattr(method.shift, "digest", None) for method in methods if method.control}
    for method in tested:
        random = randomised(method.ablation_of or method.shift, seed=seed)
        digest = getattr(random, "digest", None)
        if random is None or (digest and digest in controlled):
            continue
        controlled.add(digest)
        # Without a digest, only its name ties a stored control to its method.
        numbers, stamp = count(0 if digest else 1), digest or NO_DIGEST
        names = (f"{method.name}-{_RANDOM}" + f"-{number}" * (number > 1) if number else _RANDOM for number in numbers)
        name = next(name for name in names if name.lower() not in lineup and stored.get(name, stamp) == stamp)
        details = {} if method.ablation_of else method.details
        lineup[name.lower()] = Method(name, random, details=details, control=True)
    return list(lineup.values())


def _at_random(method: Method, seed: int) -> Method:
    decoders = tuple(cast(Any, each).at_random(seed) for each in method.decoders)
    return replace(method, name=cast(Any, decoders[0]).renamed(method.name), decoders=decoders, control=True)


def with_plain_to_fit_on(methods: list[Method]) -> list[Method]:
    """The methods, with plain decoding if a yes-bias among them is to be cross-fitted on its answers."""
    lacking = any(map(is_cross_fitted, methods)) and all(method.name != "plain" for method in methods)
    return [named("plain"), *methods] if lacking else methods


def is_cross_fitted(method: Method) -> bool:
    """Whether it is a yes-bias with no tuned number, which is worked out from plain's answers."""
    return bool(method.details.get("cross_fitted"))


def cross_fitted(plain: Sequence[Answer], labels: Sequence[bool], photos: Sequence[str]) -> list[Answer] | None:
    """The yes-bias's answers, each by the number that is best on other photos. None if there is only one photo.

    The photos are dealt into five folds. Margins stay plain's, so that one ranking of all questions gives AUROC.
    """
    folds = {photo: rank % _FOLDS for rank, photo in enumerate(sorted(set(photos)))}
    if len(folds) < 2 or any(answer.margin is None for answer in plain):
        return None
    biased = {}
    for fold in set(folds.values()):
        others = [
            (a.margin or 0.0, label) for a, label, p in zip(plain, labels, photos, strict=True) if folds[p] != fold
        ]
        biased[fold] = Method("yes-bias", yes_bias=best_bias(*zip(*others, strict=True)))
    return [
        replace(biased[folds[photo]].finish(answer), margin=answer.margin)
        for answer, photo in zip(plain, photos, strict=True)
    ]
