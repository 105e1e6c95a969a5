"""Run by Django's own test runner. There are two classes so that it has work for two processes."""

from django.contrib.auth.models import Group, Permission
from django.db import connection
from django.test import TestCase, TransactionTestCase

from shop.models import Product


class RolledBack(TestCase):
    def test_runs_in_a_migrated_test_database(self) -> None:
        with connection.cursor() as cursor:
            self.assertRegex(cursor.execute("SELECT current_database()").fetchone()[0], "^test_")
        group = Group.objects.create(name="staff")
        group.permissions.set(Permission.objects.filter(codename__endswith="_product"))
        self.assertEqual(group.permissions.count(), 4)


class Flushed(TransactionTestCase):
    reset_sequences = True

    def test_starts_from_the_first_id(self) -> None:
        self.assertEqual(Product.objects.create(name="first").pk, 1)

    def test_starts_from_the_first_id_again(self) -> None:
        self.assertEqual(Product.objects.create(name="first").pk, 1)
