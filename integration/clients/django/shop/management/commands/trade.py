"""Uses the ORM from many threads, each with its own connection."""

import os
from concurrent.futures import ThreadPoolExecutor

from django.core.management import BaseCommand
from django.db import IntegrityError, connection, transaction

from shop.models import Product

CLIENTS = int(os.environ["CLIENTS"])


def trade(client: int) -> None:
    for n in range(5):
        names = [f"{client}-{n}-{item}" for item in range(10)]
        made = Product.objects.bulk_create(Product(name=name, details={"batch": [client, n]}) for name in names)
        # Outside a transaction this is a cursor WITH HOLD.
        assert list(Product.objects.filter(details__batch=[client, n]).order_by("id").iterator(chunk_size=3)) == made
        with transaction.atomic():
            try:
                with transaction.atomic():
                    Product.objects.create(name=names[0])
                raise AssertionError("a duplicate was accepted")
            except IntegrityError:
                shared = Product.objects.select_for_update().get(name="shared")
            shared.stock += 1
            shared.save()
        with connection.cursor() as cursor:
            assert cursor.execute("SHOW timezone").fetchone() == ("UTC",)


class Command(BaseCommand):
    def handle(self, **_: object) -> None:
        Product.objects.create(name="shared")
        with ThreadPoolExecutor(CLIENTS) as threads:
            list(threads.map(trade, range(CLIENTS)))
