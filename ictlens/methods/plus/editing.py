"""Taking things out of an English description. Words are only ever removed, so no new falsehood can come in."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ictlens.data.english import ADJECTIVES, AMOUNTS, GRAMMAR, ONE, SEVERAL, WORD, is_participle, word_set

_MARK = "\ue000"  # stands before each doubted word while the text is cut
_BULLET = re.compile(r"(\s*)(#+ |[-*\u2022] |\d+[.)] |)")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?]) +(?=\W*[A-Z])|(?<=[.!?][\"\u201d]) +(?=\W*[A-Z])")
_REFERS_BACK = re.compile(
    r"\W*(it|its|they|their|he|his|she|her|these|each|both|one|another|the other|this (?!i[sm]))\b", re.I
)
_VERB = re.compile(
    r"\b(is|are|has|have|see|shows?|depicts?|features?|captures?|contains?|includes?|displays?|showcases?|portrays?"
    r"|presents?|stands?|sits?|holds?|wears?|lies?|appears?|seems?)\b"
)
_ADDITION = re.compile(
    r",? (?:along with|with|while|which|including|such as|possibly|likely|holding|carrying|wearing|surrounded by"
    r"|next to|near|beside|behind|in front of|under|on top of"
    r"|down|along|through|on|at|in)\b|, and\b| and(?= (?:there|is|has)\b)"
)
_CLAUSES = re.compile(r", and (?=(?:there|the|it|he|she|they) )")
_NEEDS_NOTHING = word_set(
    """stands sits standing sitting seated parked walking running flying lying resting grazing skiing surfing
    snowboarding skateboarding swimming smiling sleeping"""
)
_ITEM = r"[^,.:;]+"
_LIST = re.compile(rf"((?:, (?!and ){_ITEM})*?),? and ({_ITEM}?)((?: (?:on|in|at|near|next to|behind) {_ITEM})?\.)")
_LONGEST_ITEM = 5


def without(text: str, spans: Sequence[tuple[int, int]]) -> str:
    """The text without the things that are named at these spans. If nothing would be left, it stays whole.

    A thing goes with its place in a list, or with the phrase that adds it to a sentence, or else with its sentence.

    >>> text = "A man sits with a dog. It is brown. A cat is asleep. The room has a bed, a cat, and a lamp."
    >>> without(text, [found.span() for found in re.finditer("dog|cat", text)])
    'A man sits. The room has a bed and a lamp.'
    """
    if not spans or _MARK in text:
        return text
    marked = text
    for start, _ in sorted(spans, reverse=True):
        marked = marked[:start] + _MARK + marked[start:]
    lines = marked.split("\n")
    kept = _without_orphans(lines, list(map(_line, lines)))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(_renumbered(kept))).strip() or text


def _line(line: str) -> str | None:
    """What is left of a paragraph or of an entry in a list; None if nothing."""
    if _MARK not in line:
        return line
    bullet = _bullet(line)[0]
    label, colon, body = line[len(bullet) :].partition(":")
    if not colon or len(label.split()) > _LONGEST_ITEM:
        label, colon, body = "", "", line[len(bullet) :]
    if _MARK in label:
        return None
    opening = body[: len(body) - len(body.lstrip("* ") if colon else body)]
    kept = list(_kept(_BETWEEN_SENTENCES.split(body[len(opening) :])))
    return bullet + label + colon + opening + " ".join(kept) if kept else None


def _kept(sentences: Iterable[str]) -> Iterator[str]:
    """What is left of each sentence. One that goes on with "it" or "they" after a cut goes too."""
    cut = False
    for sentence in sentences:
        if not (cut and _REFERS_BACK.match(sentence)):
            cut = _MARK in sentence
            yield from filter(None, [_shortened(sentence) if cut else sentence])


def _shortened(sentence: str) -> str | None:
    """The sentence without its marked things, if that is still a sentence."""
    first, *others = _CLAUSES.split(sentence)
    if others and _is_whole(first) and all(map(_VERB.search, others)):
        return _without_clauses(first, others)
    lists = filter(None, (_LIST.fullmatch(sentence, at) for at in range(len(sentence))))
    if shorter := next(filter(None, map(_shorter_list, lists)), None):
        return shorter
    before = sentence[: sentence.index(_MARK)]
    cuts = [each.start() for each in _ADDITION.finditer(before)]
    cuts += [each.start() for each in re.finditer(r",? (\w+)\b(?!-)", before) if is_participle(each[1])]
    return next((f"{before[:cut]}." for cut in sorted(cuts, reverse=True) if _is_whole(before[:cut])), None)


def _without_clauses(first: str, others: Sequence[str]) -> str | None:
    """Of clauses that "and" joins, those that are left. Each is cut as a sentence would be."""
    kept = list(_kept([f"{each}." for each in (first, *others[:-1])] + [others[-1]]))
    joined = ", and ".join([*(each.removesuffix(".") for each in kept[:-1]), *kept[-1:]])
    return joined[:1].upper() + joined[1:] or None


def _shorter_list(found: re.Match[str]) -> str | None:
    """For a sentence with "a cup, a fork, and a plate" after its verb, the same with only the unmarked ones."""
    (start, first), end = _last_phrase(found.string[: found.start()]), found[3]
    items = [first, *found[1].split(", ")[1:], found[2]]
    kept = [each for each in items if _MARK not in each]
    if _MARK in start + end or re.search(r"\b(are|between|both) $", start):
        return None
    if not (kept and all(map(_is_an_item, items)) and _VERB.search(start)):
        return None
    return start + (" and ".join(kept) if len(kept) < 3 else f"{', '.join(kept[:-1])}, and {kept[-1]}") + end


def _is_an_item(text: str) -> bool:
    """Whether it is a short name of a thing, and no phrase such as "with a lid" or "holding a cup"."""
    words = WORD.findall(text.lower())
    if not 0 < len(words) <= _LONGEST_ITEM or _VERB.search(text):
        return False
    adds = words[0] in GRAMMAR - ONE - SEVERAL - {"the", "other"} or is_participle(words[0]) or words[0].endswith("ly")
    return not adds and _ends_well(text)


def _last_phrase(text: str) -> tuple[str, str]:
    """The text before its last noun phrase, and that phrase."""
    start = len(text)
    for word in reversed(list(WORD.finditer(text))):
        name, counts = word[0].lower(), word[0].lower() in ONE | SEVERAL | {"the"}
        if not counts and start < len(text) and (name in GRAMMAR or _VERB.fullmatch(name) or name == "including"):
            break
        start = word.start() - text[: word.start()].endswith(_MARK)
        if counts:
            break
    return text[:start], text[start:]


def _is_whole(start: str) -> bool:
    """Whether a sentence could end here."""
    clause = re.split(r"\b(?:which|while|where|that|who|and there)\b", start)[-1]
    return (
        bool(_VERB.search(clause))
        and _ends_well(start)
        and not start.count('"') % 2
        and start.count("(") == start.count(")")
    )


def _ends_well(text: str) -> bool:
    words = WORD.findall(text.lower())
    if not words:
        return False
    last = words[-1]
    needs_more = is_participle(last) or _VERB.fullmatch(last) or last in ("focus", "emphasis")
    return last in _NEEDS_NOTHING or not (needs_more or last in GRAMMAR | ADJECTIVES | AMOUNTS)


def _without_orphans(lines: Sequence[str], left: Sequence[str | None]) -> list[str]:
    """The lines that are left, less those under a lost heading, and less a heading that has lost all under it."""
    kept = list(left)
    for at in reversed(range(len(lines))):
        under = _under(lines, at)
        if kept[at] is None or (under and not any(kept[each] for each in under)):
            kept[at] = None
            for each in under:
                kept[each] = None
    return [line for line in kept if line is not None]


def _under(lines: Sequence[str], at: int) -> list[int]:
    """The lines that a heading or a line with a final colon introduces."""
    if not re.search(r"^\s*#|:\**\s*$|^\s*(\d+\. )?\*\*[^*]+\*\*\s*$", lines[at]):
        return []
    under = []
    for each in range(at + 1, len(lines)):
        if lines[each].strip():
            if _depth(lines[each]) <= _depth(lines[at]):
                break
            under.append(each)
    return under


def _depth(line: str) -> float:
    indent, bullet = _bullet(line).groups()
    if bullet.startswith("#"):
        return len(bullet) - 10
    return len(indent) + (0.5 if bullet[:1].isdigit() else 0.75 if bullet else 0)


def _renumbered(lines: Sequence[str]) -> list[str]:
    counts, numbered = dict[str, int](), []
    for line in lines:
        indent, bullet = _bullet(line).groups()
        if bullet[:1].isdigit():
            counts[indent] = 1 if bullet[:-2] == "1" else counts.get(indent, 0) + 1
            line = indent + str(counts[indent]) + line[len(indent) + len(bullet) - 2 :]
        elif line.strip() and not (indent or bullet.strip("# ")):
            counts.clear()
        numbered.append(line)
    return numbered


def _bullet(line: str) -> re.Match[str]:
    found = _BULLET.match(line)
    assert found
    return found
