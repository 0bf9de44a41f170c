from django.db import migrations

from pgweir.contrib.django.operations import InstallWeir


class Migration(migrations.Migration):
    dependencies = (("pgweir", "0002_operator_pages"),)
    operations = (InstallWeir(),)
