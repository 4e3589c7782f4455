"""The thread that steps the text engine, for the jobs that the server's event loop hands to it."""

import threading
from queue import SimpleQueue
from time import monotonic

from jiuzhang_cli.errors import JzError, Note, RunError, Shortfall
from jiuzhang_cli.model import Model
from jiuzhang_cli.server.job import Job, Written
from jiuzhang_cli.server.refusals import Refusal
from jiuzhang_cli.text.engine import MOST_SLOTS, TextEngine, Ticket
from jiuzhang_cli.text.model import MEMORY_ADVICE
from jiuzhang_cli.text.request import TextRequest

# Caches start with room for this many tokens, since a request that needs larger ones waits for the others to finish.
FEWEST_POSITIONS = 2048
# Sending a chunk takes a core from the kernels. So streams gather their tokens this long for each other running answer.
GATHERING_SECONDS = 0.008


class TextWorker:
    def __init__(self, model: Model, most_queued: int, note: Note) -> None:
        self.model = model
        self.most_queued = most_queued
        self.note = note
        self.queued = 0  # prompts, counted by the event loop
        self.engine = self._new_engine()
        self._inbox: SimpleQueue[Job] = SimpleQueue()
        self._jobs: dict[Ticket, Job] = {}
        self._streamed_at = 0.0
        self._thread = threading.Thread(target=self._work, name="jz-text", daemon=True)

    def start(self) -> None:
        """One token is written first, so that the weights are loaded, and any fault shows, before a client comes."""
        ticket = self.engine.submit(TextRequest(ids=(0,), max_tokens=1))
        try:
            self.engine.step()
            if ticket.error:
                raise ticket.error
        except Shortfall as error:  # there is no request yet that could be made smaller
            raise Shortfall(str(error).replace(MEMORY_ADVICE, "Try a smaller model.")) from error
        self._thread.start()

    def add(self, job: Job) -> None:
        """Each job that is added must be removed, however it ends."""
        if len(job.requests) > self.most_queued:
            raise Refusal(413, f"`prompt` has more than the {self.most_queued} prompts that may wait at once.")
        if self.queued + len(job.requests) > self.most_queued:
            raise Refusal(429, f"The queue of {self.most_queued} prompts is full. Try again soon.")
        self.queued += len(job.requests)
        self._inbox.put(job)

    def remove(self, job: Job) -> None:
        self.queued -= len(job.requests)
        job.is_cancelled = True

    def _new_engine(self) -> TextEngine:
        return TextEngine(self.model.text, self.model.name, MOST_SLOTS, fewest_positions=FEWEST_POSITIONS)

    def _work(self) -> None:
        while True:
            try:
                self._take_a_job()
                self._step()
            except Exception as error:  # of the model or the machine, so no answer in progress can be trusted
                self._fail_all(self._explained(error))
                self.engine = self._new_engine()

    def _take_a_job(self) -> None:
        """Gives the engine the next job. With nothing to step, it waits for one."""
        if self.engine.waiting:  # the last job must start first, so that a long queue holds no tokenised prompts
            return
        if self.engine.running and self._inbox.empty():
            return
        job = self._inbox.get()
        if job.is_cancelled:
            return
        try:
            for request in job.requests:
                ticket = self.engine.submit(request, job.scores_prompt)
                job.tickets.append(ticket)
                self._jobs[ticket] = job
        except Exception as error:
            self._fail(job, self._explained(error))

    def _step(self) -> None:
        for ticket, job in list(self._jobs.items()):
            if job.is_cancelled:
                self.engine.cancel(ticket)
                del self._jobs[ticket]
        with self.model.unchanged_weights():
            deltas = self.engine.step()
        for ticket, _ in deltas:
            job = self._jobs.pop(ticket) if ticket.is_finished else self._jobs[ticket]
            is_first_token = ticket not in job.written
            job.written[ticket] = Written(len(ticket.answer.token_ids), is_whole=ticket.result is not None)
            if ticket.error:
                self._fail(job, ticket.error)
            elif ticket.is_finished or (job.streams and is_first_token):
                job.wake()
        self._wake_streams_if_due()

    def _wake_streams_if_due(self) -> None:
        """A lone stream is due at every step."""
        others = len(self.engine.running) - 1
        if monotonic() - self._streamed_at < others * GATHERING_SECONDS:
            return
        self._streamed_at = monotonic()
        for job in set(self._jobs.values()):
            if job.streams and job.written:
                job.wake()

    def _explained(self, error: Exception) -> JzError:
        if isinstance(error, JzError):
            return error
        self.note(f"A request failed with {type(error).__name__}: {error}")
        return RunError(f"The request failed with {type(error).__name__}. The server's log has more.")

    def _fail(self, job: Job, error: JzError) -> None:
        job.error = error
        job.is_cancelled = True
        job.wake()

    def _fail_all(self, error: JzError) -> None:
        for job in set(self._jobs.values()):
            self._fail(job, error)
        self._jobs.clear()
