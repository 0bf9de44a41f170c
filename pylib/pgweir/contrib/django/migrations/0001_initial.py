from django.db import migrations

from pgweir.contrib.django.operations import InstallWeir


class Migration(migrations.Migration):
    operations = (InstallWeir(),)
