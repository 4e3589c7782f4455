"""The thread that steps the text engine, for the jobs that the server's event loop hands to it."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property
from queue import SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from jiuzhang_cli.checkpoints.sources.source import public_name
from jiuzhang_cli.errors import JzError, Note, PastContext, UsageError
from jiuzhang_cli.model import Model
from jiuzhang_cli.server.job import Job
from jiuzhang_cli.server.refusals import Refusal, past_context, unexpected
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.engine import Pace, TextEngine, Ticket
from jiuzhang_cli.text.events import Failed, Finished, Started, Token
from jiuzhang_cli.text.openai.calls import Call
from jiuzhang_cli.text.request import NO_LIMIT, TextRequest
from jiuzhang_cli.text.sizing import MOST_ANSWERS, shared_sizes

# A chunk of a prompt is cut to take about this long, and that is how long it holds up the other answers.
CHUNK_SECONDS = 0.2
# Sending a chunk takes a core from the kernels. So streams gather their tokens this long for each other running answer.
GATHERING_SECONDS = 0.008
# Unsent answers may hold this many log-probabilities between them. With their JSON, that is about 250 MB.
MOST_LOGPROBS = 500_000

Result = TypeVar("Result")


class Errand(NamedTuple):
    """Work that needs the model's tokenizer or template, and no step."""

    work: Callable[[], Any]
    outcome: Future[Any]


class TextWorker:
    def __init__(self, model: Model, most_queued: int, note: Note, aliases: Sequence[str] = ()) -> None:
        self.model = model
        self.aliases = aliases
        self.most_queued = most_queued
        self.note = note
        self.queued = 0  # prompts, counted by the event loop
        sizes = shared_sizes(model.text, MOST_ANSWERS)
        self.engine = TextEngine(model.text, model.name, sizes, pace=Pace(CHUNK_SECONDS))
        self._inbox: SimpleQueue[Job | Errand] = SimpleQueue()
        self._jobs: dict[Ticket, Job] = {}
        self._with_logprobs: set[Job] = set()  # until their replies have been sent
        self._streamed_at = 0.0
        self._thread = threading.Thread(target=self._work, name="jz-text", daemon=True)

    def start(self) -> None:
        """Write two tokens first, so that the weights are loaded, and any fault shows, before a client comes."""
        ticket = self.engine.submit(TextRequest(ids=(0,), max_tokens=2, ignore_eos=True))
        while not ticket.is_finished:
            self.engine.step()
        ticket.result()
        if self.why_no_chats:
            self.note(self.why_no_chats)
        self._thread.start()

    @cached_property
    def why_no_chats(self) -> str | None:
        text = self.model.text
        if text.chat_template or text.prompter(TextRequest()):
            return None
        return f"{text.source.name} has no chat template. Serve it with --chat-template, or use /v1/completions."

    def check(self, call: Call) -> None:
        """Refuse a call that can never be served, before time is spent on making its requests."""
        if call.is_chat and self.why_no_chats:
            raise UsageError(self.why_no_chats)
        if len(call.options) > self.most_queued:
            raise Refusal(413, f"`prompt` and `n` ask for more than the {self.most_queued} answers that may wait.")

    def name_for(self, asked: Any) -> str:
        """Give the name by which a reply calls the model: the alias that was asked for, or else its own."""
        return str(asked) if asked in self.aliases else public_name(self.model.name)

    def add(self, job: Job) -> None:
        """Queue a job. Each job that is added must be removed, however it ends."""
        self._take_places(len(job.requests))
        self._inbox.put(job)

    def remove(self, job: Job) -> None:
        self.queued -= len(job.requests)
        job.is_cancelled = True

    async def run(self, work: Callable[[], Result]) -> Result:
        """Do some work on this thread, between two steps. It takes a place in the queue, as a prompt does."""
        self._take_places(1)
        outcome: Future[Result] = Future()
        self._inbox.put(Errand(work, outcome))
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            self.queued -= 1

    def _take_places(self, count: int) -> None:
        if self.queued + count > self.most_queued:
            raise Refusal(429, f"The queue of {self.most_queued} prompts is full. Try again soon.")
        self.queued += count

    def _work(self) -> None:
        while True:
            try:
                self._take_jobs()
                self._step()
            except Exception as error:  # of the model or the machine, so no answer in progress can be trusted
                self._fail_all(self._explained(error))

    def _take_jobs(self) -> None:
        """Give the engine as many jobs as it can start, so that a long queue holds no tokenised prompts.

        With nothing to step, wait for one.
        """
        deadline = monotonic() + CHUNK_SECONDS
        while not self._jobs or (len(self._jobs) < MOST_ANSWERS and not self._inbox.empty() and monotonic() < deadline):
            job = self._inbox.get()
            if isinstance(job, Errand):
                self._run_errand(job)
            elif not job.is_cancelled:
                self._submit(job)

    def _run_errand(self, errand: Errand) -> None:
        if not errand.outcome.set_running_or_notify_cancel():  # its client left while it waited
            return
        try:
            errand.outcome.set_result(errand.work())
        except Exception as error:
            errand.outcome.set_exception(self._explained(error))

    def _submit(self, job: Job) -> None:
        try:
            for index, request in enumerate(job.requests):
                if index % job.copies == 0:  # a prompt's answers share its tokens, but pictures may vary with the seed
                    tokenised = None if request.image else self.model.text.prompt(request)
                ticket = self.engine.submit(request, job.scores_prompt, tokenised)
                job.tickets.append(ticket)
                self._jobs[ticket] = job
                self._fit_to_pool(ticket.answer, is_unlimited=request.max_tokens == NO_LIMIT)
                if job.scores_prompt:
                    self._count_logprobs(job, len(ticket.answer.prompt_ids) * (ticket.answer.logprob_count + 1))
                if job.is_cancelled:
                    return
        except Exception as error:
            self._fail(job, self._explained(error))

    def _fit_to_pool(self, answer: Answer, is_unlimited: bool) -> None:
        """Treat a pool that holds less than the model's context as the context, since clients know only that limit."""
        room = self.engine.sizes.positions
        if len(answer.prompt_ids) > room:
            raise PastContext(f"The prompt is {len(answer.prompt_ids)} tokens, and the pool of pages holds fewer.")
        if is_unlimited:
            answer.context = min(answer.context, room + 1)  # the last token is never fed back

    def _count_logprobs(self, job: Job, count: int) -> None:
        """Add to the log-probabilities that a job holds. If there are too many, fail the job that holds most."""
        job.logprobs += count
        self._with_logprobs = {job, *(other for other in self._with_logprobs if not other.is_cancelled)}
        if job.logprobs > MOST_LOGPROBS:
            message = f"A reply can hold {MOST_LOGPROBS:,} `logprobs`. Ask for fewer, or for fewer tokens."
            self._fail(job, Refusal(413, message))
        elif sum(other.logprobs for other in self._with_logprobs) > MOST_LOGPROBS:
            largest = max(self._with_logprobs, key=lambda other: other.logprobs)
            self._fail(largest, Refusal(429, "Unsent replies hold too many `logprobs`. Try again soon."))

    def _step(self) -> None:
        for ticket, job in list(self._jobs.items()):
            if job.is_cancelled:
                ticket.cancel()
                del self._jobs[ticket]
        with self.model.unchanged_weights():
            news = self.engine.step()
        for ticket, event in news:
            job = self._jobs.pop(ticket) if isinstance(event, Finished | Failed) else self._jobs[ticket]
            if isinstance(event, Started):
                job.first_token_at = job.first_token_at or monotonic()
            if isinstance(event, Token) and event.likeliest:
                self._count_logprobs(job, len(event.likeliest) + 1)
            if isinstance(event, Finished | Failed) or (job.streams and isinstance(event, Started)):
                job.wake()
        self._wake_streams_if_due()

    def _wake_streams_if_due(self) -> None:
        """Wake the streams that have begun. A lone stream is due at every step."""
        others = len(self.engine.running) - 1
        if monotonic() - self._streamed_at < others * GATHERING_SECONDS:
            return
        self._streamed_at = monotonic()
        for job in {job for ticket, job in self._jobs.items() if job.streams and ticket.events}:
            job.wake()

    def _explained(self, error: Exception) -> JzError:
        if isinstance(error, PastContext):
            return past_context(error, self.engine.sizes.positions)
        return error if isinstance(error, JzError) else unexpected(error, self.note)

    def _fail(self, job: Job, error: JzError) -> None:
        job.error = error
        job.is_cancelled = True
        job.wake()

    def _fail_all(self, error: JzError) -> None:
        for job in self._jobs.values():
            self._fail(job, error)
        self._jobs.clear()
        self.engine.cancel_all()  # now, since no step runs again once a weight file has been written to
