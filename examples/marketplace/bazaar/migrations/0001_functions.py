from django.db import migrations

FUNCTIONS = """
create function order_total(o record) returns bigint language plpgsql stable as $$
begin
  return (select coalesce(sum(price), 0) from bazaar_line where order_id = o.id);
end $$;

create function in_escrow(o record) returns bigint language plpgsql stable as $$
begin
  return weir.credit_balance('escrow:' || o.id);
end $$;

create function order_fee(o record) returns bigint language plpgsql stable as $$
begin
  return in_escrow(o) / 20;
end $$"""


class Migration(migrations.Migration):
    operations = (
        migrations.RunSQL([FUNCTIONS], "drop function order_total, in_escrow, order_fee"),
    )
