from django.db import models


class Product(models.Model):
    name = models.TextField(unique=True)
    stock = models.PositiveIntegerField(default=0)
    details = models.JSONField(default=dict)

    class Meta:
        indexes = (models.Index(fields=["stock"], name="by_stock"),)
