"""For each line of input, makes a request on every connection of a pre-pinging pool and prints the outcomes."""

import asyncio
import os
import sys
from contextlib import ExitStack

from sqlalchemy import Engine, create_engine, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

CLIENTS = int(os.environ["CLIENTS"])


def serve(engine: Engine) -> None:
    with ExitStack() as filling:
        for _ in range(CLIENTS):
            filling.enter_context(engine.connect())
    for _ in sys.stdin:
        # The pool hands its connections out in turn.
        for _ in range(CLIENTS):
            try:
                with engine.begin() as connection:
                    outcome = connection.scalar(text("SELECT word FROM answer"))
            except DBAPIError as error:
                outcome = str(error).splitlines()[0]
            print(outcome, flush=True)
    engine.dispose()


if sys.argv[1] == "asyncpg":
    engine = create_async_engine("postgresql+asyncpg://", pool_size=CLIENTS, pool_pre_ping=True)
    asyncio.run(greenlet_spawn(serve, engine.sync_engine))
else:
    serve(create_engine("postgresql+psycopg://", pool_size=CLIENTS, pool_pre_ping=True))
