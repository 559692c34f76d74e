"""Facts that a small language model may know: a prompt with its subject in brackets, and the answer."""

import re
from itertools import groupby
from typing import NamedTuple


class Fact(NamedTuple):
    prompt: str
    subject: range
    """The subject's characters."""
    answer: str
    rival: str | None = None
    """Another answer of the same kind, where the question is a contrast."""


def _facts(*templates: tuple[str, str]) -> list[Fact]:
    """From templates, each with its pairs of a subject and an answer."""
    return [
        Fact(template.format(subject), range(start, start + len(subject)), f" {answer}")
        for template, pairs in templates
        for start in [template.index("{}")]
        for subject, answer in (pair.split(":") for pair in re.split(r",\s+", pairs))
    ]


def with_rivals(facts: list[Fact]) -> list[Fact]:
    """Each against the answer that follows it in its template. A template of one fact has none."""

    def template(fact: Fact) -> tuple[str, str]:
        return fact.prompt[: fact.subject.start], fact.prompt[fact.subject.stop :]

    groups = [list(group) for _, group in groupby(facts, template)]
    pairs = (pair for group in groups if len(group) > 1 for pair in zip(group, group[1:] + group[:1]))
    return [fact._replace(rival=other.answer) for fact, other in pairs]


#: The stand-ins were chosen on these.
CHOSEN_ON = _facts(
    ("The capital of {} is", "France:Paris, Japan:Tokyo, Russia:Moscow"),
    ("The official language of {} is", "Brazil:Portuguese, Austria:German"),
    ("The city of {} is located in the country of", "Madrid:Spain, Cairo:Egypt"),
    ("The opposite of {} is", "hot:cold, up:down"),
    ("The {} is made by a company called", "iPhone:Apple"),
    ("{} is the capital of", "Rome:Italy, Berlin:Germany"),
    ("{} plays the sport of", "Michael Jordan:basketball, Tiger Woods:golf"),
)

#: The figures are reported on these. No subject is among those above.
REPORTED_ON = _facts(
    (
        "The capital of {} is",
        "Greece:Athens, Poland:Warsaw, Ireland:Dublin, Norway:Oslo, Peru:Lima, Iraq:Baghdad",
    ),
    ("The capital city of {} is called", "Hungary:Budapest, China:Beijing, Portugal:Lisbon"),
    ("The people of {} speak", "Mexico:Spanish, Sweden:Swedish, Iran:Persian, Turkey:Turkish"),
    ("The currency of {} is the", "Britain:pound, America:dollar, Finland:euro"),
    ("The {} is in the city of", "Eiffel Tower:Paris, Colosseum:Rome, Kremlin:Moscow, Space Needle:Seattle"),
    ("The country of {} lies on the continent of", "Kenya:Africa, Belgium:Europe, Vietnam:Asia"),
    (
        "The city of {} is in the state of",
        "Houston:Texas, Miami:Florida, Chicago:Illinois, Boston:Massachusetts",
    ),
    ("The color of {} is", "grass:green, blood:red, snow:white"),
    ("The plural of {} is", "child:children, mouse:mice"),
    ("The author of {} is William", "Hamlet:Shakespeare"),
    ("The sport that {} plays is", "Roger Federer:tennis, Lionel Messi:soccer, Tom Brady:football"),
    ("The {} was created by the company", "Xbox:Microsoft, PlayStation:Sony, Kindle:Amazon, Wii:Nintendo"),
)

#: These begin with their subject, which then lies on the attention sink.
SUBJECT_FIRST = _facts(
    ("{} is the capital of", "London:England, Ottawa:Canada, Vienna:Austria, Bangkok:Thailand"),
    ("{} is a city in the state of", "Dallas:Texas, Denver:Colorado, Detroit:Michigan"),
    ("{} was a famous player of", "Babe Ruth:baseball, Wayne Gretzky:hockey"),
    ("{} was written by Charles", "Oliver Twist:Dickens"),
)
