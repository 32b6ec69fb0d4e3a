"""Hook names: TransformerLens 4's spellings of them, and filters over them."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ictlens.core.errors import InputError
from ictlens.core.heads import UNKNOWN_TOWER, VISION

type NamesFilter = str | Sequence[str] | Callable[[str], bool]

HEAD_INPUTS = ("hook_q_input", "hook_k_input", "hook_v_input")

_ALIASES = {
    "hook_resid_pre": "hook_in",
    "hook_resid_mid": "ln2.hook_in",
    "hook_resid_post": "hook_out",
    "hook_attn_out": "attn.hook_out",
    "hook_mlp_out": "mlp.hook_out",
    **{name: f"attn.{name}" for name in HEAD_INPUTS},
    "attn.hook_q": "attn.q.hook_out",
    "attn.hook_k": "attn.k.hook_out",
    "attn.hook_v": "attn.v.hook_out",
    "attn.hook_z": "attn.o.hook_in",
    "hook_embed": "embed.hook_out",
    "hook_image_embed": "vision_projector.hook_out",
    "hook_unembed": "unembed.hook_out",
    "vision.hook_embed": "vision.embed.hook_out",
    "vision.projector.hook_in": "vision_projector.hook_in",
}
_FAMILIAR = {alias: name for name, alias in _ALIASES.items()}
_CACHED_BY_DEFAULT = re.compile(r"hook_(z|resid_\w+|attn_out|mlp_out|embed|image_embed|scale|in)$")


@dataclass(frozen=True)
class _Anywhere:
    accepts: Callable[[str], bool]

    def __call__(self, name: str) -> bool:
        return self.accepts(name)


def anywhere(predicate: Callable[[str], bool]) -> Callable[[str], bool]:
    """The same predicate, offered every hook point.

    A bare predicate is not offered the points under `vision.`, nor `hook_q_input`, `hook_k_input` and `hook_v_input`.

    >>> names = ["blocks.0.attn.hook_z", "vision.blocks.0.attn.hook_z"]
    >>> select(lambda name: name.endswith("hook_z"), names)
    ['blocks.0.attn.hook_z']
    >>> select(anywhere(lambda name: name.endswith("hook_z")), names)
    ['blocks.0.attn.hook_z', 'vision.blocks.0.attn.hook_z']
    """
    return _Anywhere(predicate)


def _renamed(name: str, table: dict[str, str]) -> str:
    block = re.match(r"(vision\.)?blocks\.\d+\.", name)
    split = block.end() if block else 0
    return name[:split] + table.get(name[split:], name[split:])


def familiar(name: str) -> str:
    """The name that a hook point goes by here.

    >>> familiar("blocks.3.attn.o.hook_in"), familiar("hook_embed")
    ('blocks.3.attn.hook_z', 'hook_embed')
    """
    return _renamed(name, _FAMILIAR)


def cached_by_default(name: str) -> bool:
    """`hook_z`, and all that decomposing the residual stream needs."""
    return _CACHED_BY_DEFAULT.search(name) is not None


def select(wanted: NamesFilter, names: Collection[str], *, head_inputs: bool = False) -> list[str]:
    """The `names` that a name, a list of names or a predicate stands for: at least one.

    With `head_inputs`, a bare predicate is offered `HEAD_INPUTS` too.
    """
    if callable(wanted):
        hidden = () if head_inputs else HEAD_INPUTS
        offered = [name for name in names if not (name.startswith(VISION) or name.endswith(hidden))]
        offered = list(names) if isinstance(wanted, _Anywhere) else offered
        chosen = [name for name in offered if wanted(name)]
        chosen = chosen or [name for name in offered if wanted(_renamed(name, _ALIASES))]
        if not chosen and (missed := next(filter(wanted, names), None)):
            raise InputError(f"a bare predicate does not reach {missed}; name it, or pass ictlens.anywhere(predicate)")
    else:
        chosen = list(dict.fromkeys(map(familiar, [wanted] if isinstance(wanted, str) else wanted)))
    for name in chosen:
        if name not in names:
            if name.startswith(VISION) and not any(each.startswith(VISION) for each in names):
                raise InputError(UNKNOWN_TOWER)
            close = "".join(f" (did you mean {guess!r}?)" for guess in difflib.get_close_matches(name, names, 1))
            raise InputError(f"no hook point is named {name!r}{close}; model.hook_dict lists them all")
    if not chosen:
        raise InputError("the filter matches no hook point; model.hook_dict lists their names")
    return chosen
