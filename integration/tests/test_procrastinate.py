"""Procrastinate, a job queue made of LISTEN, triggers and functions."""

import asyncio
import contextlib

from procrastinate import App, PsycopgConnector

from harness.database import Database
from harness.pooler import POOL_SIZE
from harness.waiting import PATIENCE

WORKERS = POOL_SIZE + 2
JOBS = 60


def test_more_workers_than_backends_are_woken_and_run_each_job_once(db: Database) -> None:
    done = asyncio.Queue()

    def new_app() -> App:
        app = App(connector=PsycopgConnector(conninfo=db.url()))

        @app.task(name="record")
        async def record(n: int) -> None:
            done.put_nowait(n)

        return app

    async def work() -> None:
        async with new_app().open_async() as app:
            # With polling out of reach, only a notification can wake a worker.
            await app.run_worker_async(fetch_job_polling_interval=3600, install_signal_handlers=False)

    async def main() -> list[int]:
        async with new_app().open_async() as app:
            await app.schema_manager.apply_schema_async()
            workers = [asyncio.create_task(work()) for _ in range(WORKERS)]
            try:
                return await asyncio.wait_for(produce(app), PATIENCE)
            finally:
                for worker in workers:
                    worker.cancel()
                    with contextlib.suppress(asyncio.CancelledError):
                        await worker

    async def produce(app: App) -> list[int]:
        # A worker may be between its first look at the queue and its LISTEN, so a nudge is repeated while it is quiet.
        ran = []
        for batch in range(0, JOBS, 10):
            for n in range(batch, batch + 10):
                await app.tasks["record"].configure(lock=f"lock{n % 3}").defer_async(n=n)
            while len(ran) < batch + 10:
                try:
                    if (n := await asyncio.wait_for(done.get(), 1)) >= 0:
                        ran.append(n)
                except TimeoutError:
                    await app.tasks["record"].defer_async(n=-1)
        return ran

    assert sorted(asyncio.run(main())) == list(range(JOBS))
    statuses = "SELECT status::text, count(*) FROM procrastinate_jobs WHERE args->>'n' <> '-1' GROUP BY 1"
    assert db.rows(statuses) == [("succeeded", JOBS)]
