"""A conversation as the text that a chat template makes of it."""

from typing import Any

from jinja2 import TemplateError

from ictlens.core.errors import InputError, first_line
from ictlens.models.messages import Conversation, Messages
from ictlens.models.template import Template

_MAX_CHARS_PER_TOKEN = 16  # lets an absurd prompt be refused without tokenising it


def is_templated(chat: Conversation, template: Template) -> bool:
    """Whether it is one text that has the chat template around it already."""
    texts = chat.parts("text")
    return len(texts) == 1 + bool(chat.system) and template.is_applied(texts[-1]["text"])


def rendered(chat: Conversation, processor: Any, template: Template, n_ctx: int) -> str:
    """Its text, up to where the model speaks or goes on. A template that would leave anything out is refused."""
    texts = [part["text"] for part in chat.parts("text")]
    if (length := sum(map(len, texts))) > _MAX_CHARS_PER_TOKEN * n_ctx:
        raise InputError(f"a prompt of {length:,} characters is over the limit of {n_ctx:,} tokens")
    tokens = {kind: token for kind in ("image", "video") if (token := getattr(processor, f"{kind}_token", None))}
    for kind, token in tokens.items():
        if any(token in text for text in texts):
            raise InputError(
                f"the prompt holds {token}, which the chat template adds itself; "
                f"pass the bare question with {kind}=, or the processor's own output"
            )
    if not processor.chat_template:
        raise InputError("the processor has no chat template; pass its own output in place of a prompt")
    if is_templated(chat, template):
        if chat.system or any(map(chat.parts, tokens)):
            extra = "a system text" if chat.system else "an image"
            raise InputError(f"the prompt has the chat template but no place for {extra}; pass the bare question")
        return str(texts[0])
    if len(chat.prompt) > 1 and not template.has_turns:
        raise InputError("this model's prompts have no roles, so no system text or earlier turns; pass one prompt")
    text = _through(processor, chat.messages)
    for kind, token in tokens.items():
        if (kept := text.count(token)) != (given := len(chat.parts(kind))):
            raise InputError(
                f"the chat template keeps a place for {kept} of the {given} {kind}s; "
                f"put them in the user's turns, or set a processor.chat_template that takes them"
            )
    if len(texts) > 1:
        _require_every_text(processor, chat.messages)
    return text


def reply_length(chat: Conversation, processor: Any) -> int:
    """How many tokens its last turn adds, if that is a reply."""
    if len(chat.prompt) == len(chat.messages):
        return 0
    texts = [_through(processor, messages) for messages in (chat.messages, chat.prompt)]
    whole, prompt = processor.tokenizer(texts, verbose=False)["input_ids"]
    return max(0, len(whole) - len(prompt))


def _require_every_text(processor: Any, messages: Messages) -> None:
    """Put a mark in the place of each text, and see that all come through."""
    roles: dict[str, str] = {}

    def marked(part: dict[str, Any], role: str) -> dict[str, Any]:
        if not part.get("text"):
            return part
        roles[mark := f"\ue000{len(roles)}\ue000"] = role
        return part | {"text": mark}

    outline = [{**turn, "content": [marked(part, turn["role"]) for part in turn["content"]]} for turn in messages]
    text = _through(processor, outline)
    if lost := [role for mark, role in roles.items() if mark not in text]:
        raise InputError(f"the chat template would drop a {lost[0]} text; put it into the user's message")


def _through(processor: Any, messages: Messages) -> str:
    ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
    try:
        return str(processor.apply_chat_template(messages, **{ending: True}))
    except (TemplateError, ValueError) as error:
        raise InputError(f"the chat template refuses these messages: {first_line(error)}") from error
