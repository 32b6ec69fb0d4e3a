"""The small, closed classes of English words by which the name of an object is found in a sentence."""

import re


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


WORD = re.compile(r"[^\W_]+(?:['\u2019-][^\W_]+)*")
_PARTICIPLE = re.compile(r".{2,}(ing|ed)")

ONE = word_set("a an another one")
"""What brings one new thing into a text."""
SEVERAL = word_set(
    "some several many multiple various numerous few two three four five six seven eight nine ten eleven twelve"
)
COLOURS = word_set(
    """red orange yellow green blue purple violet pink brown black white gray grey beige tan silver gold golden
    maroon teal turquoise cream navy dark light bright pale colorful colourful"""
)
GRAMMAR = (
    ONE
    | SEVERAL
    | word_set(
        """the this that these those each every any all both either neither no not nor other others such same
        i you he she it we they me him her us them my your his its our their who whom whose which what there here
        and or but so as if than then while when where because although though whether
        in on at of to for from by with without within into onto over under above below beneath behind beside besides
        between among amidst around near nearby next along alongside across against through toward towards up down
        off out inside outside atop underneath upon past beyond during about like via away apart ahead together
        is are was were be been being am has have had do does did can could may might must shall should will would
        also too very more most less just only even still possibly probably likely perhaps partially partly slightly
        visible present seen shown made set held worn hung lit built drawn written taken put left full close closer
        further farther adjacent available typical similar suitable ready sit stand appear seem"""
    )
)
"""Words that end the name of a thing."""
ADJECTIVES = COLOURS | word_set(
    """large small big little tiny huge tall short long wide narrow thin thick high low larger smaller old young new
    modern vintage classic traditional simple plain clean clear cloudy sunny busy calm cozy quiet empty open single
    round square flat smooth soft fresh lush dense rustic sleek vibrant beautiful different distinct main prominent
    wooden metal metallic plastic white-colored grassy snowy sandy rocky leafy shiny fluffy spacious indoor outdoor
    urban rural natural rectangular circular cylindrical decorative neutral casual professional elderly
    serene picturesque formal public artificial healthy common messy muddy dirty plush standard typical"""
)
_NOUNS_IN_ING = word_set(
    """building ceiling painting railing awning ring string swing wing earring drawing clothing frosting icing topping
    bedding dressing pudding dumpling duckling seedling stocking carving shed sled seaweed weed seed reed
    dining living parking batting racing seating cutting frying washing swimming setting lighting gathering"""
)
AMOUNTS = word_set(
    """pair group couple number variety piece slice set bunch row stack pile collection lot herd flock cluster mix
    mixture series range selection assortment array total type kind sort part portion section bit line patch layer"""
)
"""As in "a pair of skis", where the thing comes after "of"."""
NO_THINGS = AMOUNTS | word_set(
    """image scene view shot close-up closeup snapshot background backdrop foreground
    setting area space place spot side corner edge end top bottom middle center centre front back rear right surface
    atmosphere sense feel feeling look mood moment time day night way manner style design pattern shape form size color
    colour shade hue tone tint texture detail feature element object item thing subject focus point angle contrast
    glow touch hint glimpse blend balance effect finish scheme theme layout structure material quality level distance
    depth event game match sport trick task role purpose example overview analysis summary breakdown meal home body
    stance pose posture gaze smile motion display landscape habitat context process state appeal charm aesthetic
    interior exterior use ride walk break trip journey step shadow reflection word letter text name answer
    problem issue difference reason chance error mistake danger risk story joke
    ecosystem culture practice half course option model broadcast lighting seating gathering emphasis"""
)
"""Nouns that name nothing that could be pointed at."""
PICTURES = word_set("picture photo photograph frame")
"""Mostly the photo itself, and sometimes a thing in it."""

_ENDINGS = (
    (r"^people$", "person"),
    (r"^children$", "child"),
    (r"(?<=^m)en$|(?<=wom)en$", "an"),
    (r"(?<=kni)ves$", "fe"),
    (r"(?<=l|a)ves$(?<!waves)", "f"),
    (r"(?<=^bus)es$|(?<=ss|ch|sh|.x|to)es$", ""),
    (r"(?<=..)ies$(?<!species)(?<!series)(?<!cookies)", "y"),
    (r"(?<![siu])s$(?<!species)(?<!series)|(?<=^ski)s$", ""),
)


def is_participle(word: str) -> bool:
    """Whether it is formed like "standing" or "parked", and is no noun like "building"."""
    return bool(_PARTICIPLE.fullmatch(word)) and word not in _NOUNS_IN_ING


def singular(noun: str) -> str:
    """One of these.

    >>> [singular(each) for each in ("women", "shelves", "waves", "buses", "berries", "ties", "skis", "grass")]
    ['woman', 'shelf', 'wave', 'bus', 'berry', 'tie', 'ski', 'grass']
    """
    return next((re.sub(ending, other, noun) for ending, other in _ENDINGS if re.search(ending, noun)), noun)
