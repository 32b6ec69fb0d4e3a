"""The trials of a checkpoint. Each returns what it found, or raises `Failure` with the cause."""

from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ictlens.core.answers import Task, parse_answer
from ictlens.core.heads import hook_name
from ictlens.core.images import open_image
from ictlens.core.shift import Shift
from ictlens.data.samples import sample_photos
from ictlens.engine.decoder import Request
from ictlens.engine.scene import Scene
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.method import Method
from ictlens.models.hooked import HookedLVLM
from ictlens.tasks.pope import ask_about
from ictlens.tasks.yesno import PROMPTS, Question

_KNOWN = {"cat": "chelsea", "cup": "coffee", "motorcycle": "motorcycle_left", "flower": "flower"}
"""Objects, each with the one of these sample photos that shows it."""
_MOST_WRONG = 2
_LONG, _SHORT = ask_about("cat") + PROMPTS["yes-no"], "Describe it."
_NO_IMAGE = "Is snow white?" + PROMPTS["yes-no"]
_VISION = "suspect the image processor, the vision tower or the projector"
_STRIP = (0, 70, 451, 180)  # of the cat's photo; a model that tiles makes few tiles of it
_REPLY = Task(max_new_tokens=6)
_WIDEST_MARGIN_ERROR = 1.0
_HALF = (torch.float16, torch.bfloat16)


class Failure(Exception):
    """The model did not pass a trial. The message is the cause."""


class _InFloat32(TorchFunctionMode):
    """Runs a half-precision model in float32, with one weight at a time converted for as long as it is used."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*map(_widened, args), **{name: _widened(each) for name, each in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


def _apart(gap: float) -> str:
    return f"{gap:.0e} apart" if gap else "equal"


class Trials:
    """They are to be run in order and without gradients. The reference is always the bare Hugging Face model."""

    def __init__(self, model: HookedLVLM) -> None:
        self._model, self._path = model, model.shared_prefix()
        self._photo = open_image(sample_photos()["chelsea"].image).crop(_STRIP)
        self._dtype = str(model.cfg.dtype).removeprefix("torch.")
        self._tolerance = max(2e-3, 32 * torch.finfo(model.cfg.dtype).eps)
        self._layer = model.cfg.n_layers // 2

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        return dict(self._model.prepare(_LONG, image=self._photo))

    def _run_bare(self, inputs: dict[str, Any]) -> Float[Tensor, "d_vocab"]:
        return self._model.hf_model(**inputs, use_cache=False).logits[0, -1].float().cpu()

    @cached_property
    def _bare(self) -> Float[Tensor, "d_vocab"]:
        return self._run_bare(self._inputs)

    @cached_property
    def _cached(self) -> tuple[Float[Tensor, "d_vocab"], Any]:
        logits, cache = self._model.run_with_cache(_LONG, image=self._photo, pos_slice=-1, device="cpu")
        return logits[0, -1], cache

    @cached_property
    def _shift(self) -> Shift:
        """A push on the middle layer's heads that is several times as long as their output."""
        z = self._cached[1]["z", self._layer][0, 0].float()
        vectors = torch.zeros(self._model.cfg.shape, device="cpu")
        noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        vectors[self._layer] = 4 * z.norm() * noise / noise.norm()
        return Shift(vectors)

    @cached_property
    def _bare_steered(self) -> tuple[Float[Tensor, "d_vocab"], Float[Tensor, "head d_head"]]:
        """The logits with that shift added by a torch hook, and the heads' output that it was added to."""
        vector, seen = self._shift.vectors[self._layer], []

        def add(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            z = args[0].clone()
            seen.append(args[0][0, -1].view(vector.shape))
            z[:, -1] += vector.flatten().to(z)
            return (z,)

        with self._model.parts.decoder.layers[self._layer].self_attn.o_proj.register_forward_pre_hook(add):
            return self._run_bare(self._inputs), seen[0]

    def _gap(self, found: Tensor, expected: Tensor, cause: str) -> float:
        """Their distance as a share of the expected values' spread, which must be no more than rounding gives."""
        found, expected = found.float().cpu(), expected.float().cpu()
        gap = float((found - expected).norm() / (expected - expected.mean()).norm().clamp_min(1e-30))
        if not gap <= self._tolerance:
            raise Failure(f"{cause}: they are {gap:.1e} apart, and {self._dtype} allows {self._tolerance:.1e}")
        return gap

    def numbers(self) -> str:
        """The weights and one pass hold no NaN or infinity, and a second pass gives the same."""
        for name, weight in self._model.hf_model.named_parameters():
            if weight.is_floating_point() and not weight.is_meta and not weight.isfinite().all():
                raise Failure(f"the weight {name} holds NaN or infinite values; download the checkpoint again")
        cache = self._cached[1]
        if not self._bare.isfinite().all():
            broken = (name for name, value in cache.items() if not value.isfinite().all())
            advice = "; load it in bfloat16 or float32" * (self._model.cfg.dtype == torch.float16)
            raise Failure(f"the model overflows in {self._dtype}, first seen at {next(broken, 'the logits')}{advice}")
        cause = "the bare model gives other logits each time, as with dropout in training mode"
        self._gap(self._run_bare(self._inputs), self._bare, cause)
        return "the weights and logits are finite, and a pass repeats"

    def hooks(self) -> str:
        """Hooks read and write what torch hooks on the bare model do."""
        (logits, cache), (steered, z), name = self._cached, self._bare_steered, hook_name("z", self._layer)
        with self._model.hooks(self._shift.hooks()):
            written = self._model(_LONG, image=self._photo)[0, -1]
        gaps = [
            self._gap(logits, self._bare, "run_with_cache gives other logits than the bare model"),
            self._gap(cache[name][0, 0], z, f"{name} is not the input of o_proj"),
            self._gap(written, steered, f"a shift at {name} does not act as a torch hook on o_proj does"),
        ]
        if torch.equal(steered, self._bare):
            raise Failure(f"a change to {name} does not reach the logits")
        for layer in range(self._model.cfg.n_layers):
            parts = torch.stack([cache[part, layer].float() for part in ("resid_pre", "attn_out", "mlp_out")]).sum(0)
            self._gap(parts, cache["resid_post", layer], f"layer {layer}'s output is not the sum of its parts")
        return f"what they read and steer, and the bare model's values, are {_apart(max(gaps))}"

    def padding(self) -> str:
        """A prompt gets the same logits beside a longer one as it does alone."""
        both, alone = (self._model(prompts, image=self._photo)[:, -1] for prompts in ([_SHORT, _LONG], _SHORT))
        cause = "a padded prompt gets other logits than it does alone, so the attention mask is not kept"
        gaps = self._gap(both[0], alone[0], cause), self._gap(both[1], self._bare, "a batch changes a prompt's logits")
        return f"the logits of a padded batch and of single prompts are {_apart(max(gaps))}"

    def engines(self) -> str:
        """The shared prefix and the plain engine give the bare model's logits and replies."""
        path, scene = self._path, Scene(self._path, self._photo, seed=0)
        _, hidden = scene.clean.read_with_hidden([path.suffix(_SHORT), path.suffix(_LONG)])
        cause = "the shared prefix gives other logits than the bare model"
        gap = self._gap(path.machine.logits(hidden)[1], self._bare, cause)
        near = 2 * self._tolerance * float(self._bare.std())

        # Hooks that do not say what they change go to the plain engine.
        idle = [(hook_name("z", 0), lambda z, hook: None)]
        shifts = [None, Method("idle", idle).shift, self._shift, Method("hooks", self._shift.hooks() + idle).shift]
        engines = ["the shared prefix", "the plain engine"] * 2
        answers = Stepwise()(scene, [_LONG], shifts, Task(max_new_tokens=1, yes_no=True))
        for which, logits in enumerate([self._bare] * 2 + [self._bare_steered[0]] * 2):
            found, expected = answers[which, 0].margin or 0.0, float(path.vocabulary.margin(logits))
            if abs(found - expected) > near:
                raise Failure(f"{engines[which]} gives a margin of {found:.3f}, and the bare model {expected:.3f}")

        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        inputs = self._model.prepare(_SHORT, image=self._photo)
        output = self._model.hf_model.generate(
            **inputs, **greedy, max_new_tokens=_REPLY.max_new_tokens, output_logits=True, return_dict_in_generate=True
        )
        tokens, leads = output.sequences[0, inputs.shape[1] :].tolist(), -torch.cat(output.logits).topk(2).values.diff()
        starts = [path.vocabulary.reply(tokens[: count + 1]).rstrip("\ufffd") for count in range(len(tokens))]
        equal = []
        for (which, _), answer in Stepwise()(scene, [_SHORT], shifts[:2], _REPLY).items():
            equal.append(len(list(takewhile(answer.text.startswith, starts))))
            if equal[-1] < len(tokens) and float(leads[equal[-1]]) > near:  # rounding may decide a near tie
                raise Failure(f"{engines[which]} replies {answer.text!r}, and the bare model {starts[-1]!r}")
        return f"both give the bare model's margins and its first {min(equal)} tokens; logits are {_apart(gap)}"

    def precision(self) -> str:
        """Half precision leaves the yes/no margin near where float32 puts it."""
        model = self._model
        if model.cfg.dtype not in _HALF:
            return f"{self._dtype} needs no comparison"
        if getattr(model.hf_model, "is_quantized", False) or any(map(has_offloaded_params, model.hf_model.modules())):
            return "not compared with float32, since the weights are quantised or offloaded"
        with _InFloat32():
            exact = self._run_bare(self._inputs)
        found, expected = (float(self._path.vocabulary.margin(logits)) for logits in (self._bare, exact))
        if not abs(found - expected) <= _WIDEST_MARGIN_ERROR:
            raise Failure(
                f"a yes/no margin is {found:.2f} in {self._dtype} and {expected:.2f} in float32; "
                f"load it in another dtype"
            )
        return f"{self._dtype} moves a yes/no margin by {abs(found - expected):.2f} from float32's"

    def answers(self) -> str:
        """The model knows what four sample photos show."""
        names, photos, path = list(_KNOWN), sample_photos(), self._path
        if self._model.cfg.device.type == "cpu":  # where tiles would take minutes; the other trials have covered them
            path = self._model.shared_prefix({"tiling": False})
        prompts = [ask_about(name) + PROMPTS["yes-no"] for name in names]
        requests = [Request(Scene(path, photos[_KNOWN[name]].image, seed=0), prompts, [None]) for name in names]
        task = Task(max_new_tokens=512, yes_no=True) if path.vocabulary.reply([]) else Question.task
        replies = Stepwise().together(requests, task)
        given = {(shown, asked): replies[i][0, j] for i, shown in enumerate(names) for j, asked in enumerate(names)}
        if len(unread := [each.text for each in given.values() if parse_answer(each.text) is None]) > _MOST_WRONG:
            cause = "suspect the chat template, the tokenizer or the language model's weights"
            if parse_answer(self._model.generate(_NO_IMAGE, max_new_tokens=task.max_new_tokens)) is not None:
                cause = f"without an image it does answer, so {_VISION}"
            raise Failure(
                f"{len(unread)} of {len(given)} replies are neither yes nor no, such as {unread[0][:40]!r}; {cause}"
            )
        wrong = [pair for pair, each in given.items() if parse_answer(each.text) != (pair[0] == pair[1])]
        if len(wrong) > _MOST_WRONG:
            shown, asked = wrong[0]
            blind = all(len({parse_answer(given[one, name].text) for one in names}) == 1 for name in names)
            raise Failure(
                f"{len(wrong)} of {len(given)} known answers are wrong, such as {given[wrong[0]].text!r} to "
                f"{ask_about(asked)!r} on the photo of a {shown}"
                + f"; no answer depends on the photo, so {_VISION}"
                * blind
            )
        return f"{len(given) - len(wrong)} of {len(given)} known answers on the sample photos are right"
