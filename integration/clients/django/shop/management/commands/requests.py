"""For each line of input, has every worker thread serve one request, and prints the outcomes."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from django.core.management import BaseCommand
from django.core.signals import request_finished, request_started
from django.db import Error, connection


def request() -> str:
    # These signals are what make Django check and close its persistent connections.
    request_started.send(None)
    try:
        with connection.cursor() as cursor:
            return cursor.execute("SELECT word FROM answer").fetchone()[0]
    except Error as error:
        return str(error).splitlines()[0]
    finally:
        request_finished.send(None)


class Command(BaseCommand):
    def handle(self, **_: object) -> None:
        workers = [ThreadPoolExecutor(1) for _ in range(int(os.environ["CLIENTS"]))]
        for _line in sys.stdin:
            for outcome in [worker.submit(request) for worker in workers]:
                print(outcome.result(), flush=True)
