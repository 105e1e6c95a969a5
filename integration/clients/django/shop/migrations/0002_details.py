from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("shop", "0001_initial"),)
    operations = (
        migrations.AddField("Product", "details", models.JSONField(default=dict)),
        AddIndexConcurrently("Product", models.Index(fields=["stock"], name="by_stock")),
    )
