"""Telling one model's weights from another's, whatever their dtype or quantisation."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

type Precision = Literal["full", "float16", "quantised"]

# The relative distance up to which two sketches are of one tensor. Sketches are of weights rounded to bfloat16, so
# float32 and bfloat16 agree up to the order of a sum. Rounding to float16 first moves one weight in sixteen by a step.
_SAME, _SAME_VIA_FLOAT16, _SAME_QUANTISED = 1e-4, 1e-2, 0.4
_SAME_FINGERPRINT, _SAME_ADAPTED_FINGERPRINT = 0.02, 1e-5


class Sketch(NamedTuple):
    """Sixteen sums of a weight tensor under fixed random signs, whose distances estimate those between tensors."""

    precision: Precision
    norm: float
    sums: tuple[float, ...]

    def matches(self, other: Sketch) -> bool:
        precisions = {self.precision, other.precision}
        tolerance = (
            _SAME_QUANTISED if "quantised" in precisions else _SAME_VIA_FLOAT16 if len(precisions) > 1 else _SAME
        )
        return math.dist(self.sums, other.sums) <= tolerance * self.norm * math.sqrt(len(self.sums))


@dataclass(frozen=True, repr=False)
class ModelId:
    """Which model something was measured on. The weights decide, so a moved or renamed copy matches."""

    name: str
    shape: tuple[int, ...]
    """Layers, heads, d_head."""
    fingerprint: tuple[float, ...]
    """Three layers' `o_proj` applied to a fixed vector: the only record of the weights in steering formats 1 and 2."""
    weights: Mapping[str, Sketch] = field(default=frozendict(), hash=False)
    """A sketch of every weight tensor: tower, projector and language model."""
    adapters: Mapping[str, Sketch] = field(default=frozendict(), hash=False)
    """The same for the active adapters."""

    def __repr__(self) -> str:
        return f"{self.name} ({' x '.join(map(str, self.shape))})"

    def difference(self, other: ModelId) -> str | None:
        """How `other` differs from this model, in words; None if only in dtype or quantisation."""
        if self is other:
            return None
        if self.shape != other.shape:
            return "its layers x heads x d_head differ"
        if not (self.weights and other.weights):
            return self._fingerprint_difference(other)
        if bool(self.adapters) != bool(other.adapters):
            return "it has an active adapter" if other.adapters else "it lacks the adapter that was active"
        if _unlike(self.adapters, other.adapters):
            return "another adapter is active"
        if unlike := _unlike(self.weights, other.weights):
            return f"{len(unlike)} of its weight tensors differ, such as {unlike[0].partition(' ')[0]}"
        return None

    def _fingerprint_difference(self, other: ModelId) -> str | None:
        """All that can be told if either side has no sketches.

        An active adapter passes only if the fingerprint sees it, on the first `o_proj`, and agrees to the last digits.
        """
        adapters = [*self.adapters, *other.adapters]
        if adapters and not any(name.startswith("0.self_attn.o_proj") for name in adapters):
            return "it has an active adapter"
        quantised = any(each.precision == "quantised" for each in (*self.weights.values(), *other.weights.values()))
        share = _SAME_ADAPTED_FINGERPRINT if adapters else _SAME_QUANTISED if quantised else _SAME_FINGERPRINT
        tolerance = share * math.hypot(*self.fingerprint)
        comparable = len(self.fingerprint) == len(other.fingerprint)
        same = comparable and math.dist(self.fingerprint, other.fingerprint) <= tolerance
        return None if same else "it has an active adapter" if adapters else "its weights differ"

    def to_json(self) -> dict[str, Any]:
        """JSON values, in which the sketches are one compressed string."""
        sketches = json.dumps([dict(self.weights), dict(self.adapters)], separators=(",", ":"))
        packed = base64.b64encode(zlib.compress(sketches.encode())).decode()
        return {"name": self.name, "shape": self.shape, "fingerprint": self.fingerprint, "sketches": packed}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> ModelId:
        """The inverse of `to_json`."""
        groups = json.loads(zlib.decompress(base64.b64decode(stored["sketches"]))) if "sketches" in stored else []
        sketches = [
            {name: Sketch(precision, norm, tuple(sums)) for name, (precision, norm, sums) in group.items()}
            for group in groups
        ]
        return cls(stored["name"], tuple(stored["shape"]), tuple(stored["fingerprint"]), *sketches)


def _unlike(first: Mapping[str, Sketch], second: Mapping[str, Sketch]) -> list[str]:
    """The tensors that differ, or that only one side has."""
    return [
        name
        for name in dict.fromkeys([*first, *second])
        if not (name in first and name in second and first[name].matches(second[name]))
    ]
