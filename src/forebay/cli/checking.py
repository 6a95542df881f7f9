"""`forebay inspect --check`: read everything as training would, and note what fails."""

from dataclasses import replace
from functools import partial

from forebay._errors import ForebayError, FormatError, SampleError, SourceError
from forebay._memo import Memo
from forebay._progress import Progress
from forebay.blocks.files import FileSource
from forebay.blocks.routes import file_route
from forebay.catalog.some_files import SomeFiles
from forebay.cli.walk import Problem, source_of, walk
from forebay.dataset.dataset import Dataset
from forebay.fetch.client import Session
from forebay.plan.plan import Plan
from forebay.samples.collate import collate
from forebay.samples.samples import Context, Samples
from forebay.storage.files import Span
from forebay.storage.listing.listing import Listing

# Past these, the fault is likelier to be in the options or the connection than in some files.
MOST_UNOPENED = 100
MOST_UNFETCHED = 20


def opened(dataset: Dataset) -> tuple[Dataset, list[Problem]]:
    """The dataset without those files whose headers or footers keep it from opening."""
    source = source_of(dataset)
    problems = list[Problem]()
    if isinstance(source, FileSource):
        return dataset, problems
    while True:
        listing = source.files.listing
        try:
            with Session() as session:
                file_route(source, session).reader.close()
            break
        except FormatError as error:
            at = _named_file(str(error), listing)
            if at is None or len(listing) == 1 or len(problems) == MOST_UNOPENED:
                raise (problems[0].error if problems else error) from None
            problems.append(Problem(listing.file(at).url, error))
            rest = listing.without([at])
            source = replace(source, files=SomeFiles(source.files, rest), memo=Memo())
    return Dataset(source, dataset._steps), problems


def check(dataset: Dataset) -> tuple[int, list[Problem]]:
    """How many samples were read, and the problems, by name."""
    source = source_of(dataset)
    total = dataset.count() if isinstance(source, FileSource) else None
    seen = 0
    unfetched = 0
    problems = dict[str, Problem]()
    with Session() as session, Progress("Checking", "samples", total) as progress:
        for length, found in walk(dataset, session, partial(_try, dataset._plan(), session)):
            for problem in found:
                problems.setdefault(problem.name, problem)
                unfetched += isinstance(problem.error, SourceError)
                if unfetched > MOST_UNFETCHED:
                    raise SourceError(f"gave up after {MOST_UNFETCHED} files: {problem.reason}")
            seen += length
            progress.add(length)
    return seen, [problems[name] for name in sorted(problems)]


def _try(plan: Plan, session: Session, samples: Samples, _: list[Span]) -> list[Problem]:
    # Decoded images are large, so each is dropped before the next is made.
    size = len(samples) if plan.bulk and not samples.spans() else 1
    problems = []
    for start in range(0, len(samples), size):
        some = samples.take(slice(start, start + size))
        context = Context(session, skip=True)
        try:
            if len(made := plan.run(some, context)):
                collate(made)
        except ForebayError as error:
            name = some.origins.name(0) if size == 1 else some.origins.all[0].text
            problems.append(Problem(name, error))
        problems += [Problem(name, SampleError(reason)) for name, reason in context.skipped]
    return problems


def _named_file(message: str, listing: Listing) -> int | None:
    """The file that a message names first."""
    urls = [file.url for file in listing.all_files()]
    found = [(message.find(url), -len(url), at) for at, url in enumerate(urls) if url in message]
    return min(found)[2] if found else None
