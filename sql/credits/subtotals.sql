-- A balance is the last subtotal plus the entries after it, which keeps its cost flat.
-- The planner inlines these SQL functions into the queries that use them.

-- How many entries of a bucket lie between one subtotal and the next.
create function weir_private.subtotal_spacing() returns integer
language sql immutable
return 8;

-- Whether an entry is at or before a place in the ledger; a null place is its end.
create function weir_private.is_up_to(
  created_at timestamptz, entry_id bigint, until_time timestamptz, until_id bigint
) returns boolean language sql immutable as $$
  select (created_at, entry_id)
    <= (coalesce(until_time, 'infinity'), coalesce(until_id, 9223372036854775807))
$$;

-- A bucket's last subtotal up to a place in the ledger, if it has one.
create function weir_private.last_subtotal(
  owner text, bucket text, until_time timestamptz default null, until_id bigint default null
) returns setof weir_private.credit_subtotals language sql stable as $$
  select * from weir_private.credit_subtotals s
  where s.owner = last_subtotal.owner and s.bucket = last_subtotal.bucket
    and weir_private.is_up_to(s.created_at, s.entry_id, until_time, until_id)
  order by s.created_at desc, s.entry_id desc limit 1
$$;

-- The entries after a subtotal, or if that is null, all of them, up to a place in the ledger.
create function weir_private.entries_after(
  owner text, bucket text, after_time timestamptz, after_id bigint,
  until_time timestamptz default null, until_id bigint default null
) returns table (entry_id bigint, created_at timestamptz, amount bigint) language sql stable as $$
  select e.entry_id, e.created_at, e.amount from weir_private.credit_entries e
  where e.owner = entries_after.owner and e.bucket = entries_after.bucket
    and (e.created_at, e.entry_id) > (coalesce(after_time, '-infinity'), coalesce(after_id, 0))
    and weir_private.is_up_to(e.created_at, e.entry_id, until_time, until_id)
$$;

-- The sum of a bucket's entries up to a place.
create function weir_private.ledger_sum(
  owner text, bucket text, until_time timestamptz default null, until_id bigint default null
) returns table (balance bigint)
language sql stable as $$
  select (coalesce(s.balance, 0) + coalesce(tail.total, 0))::bigint
  from (select) nothing
  left join weir_private.last_subtotal(owner, bucket, until_time, until_id) s on true
  cross join lateral (
    select sum(e.amount) as total
    from weir_private.entries_after(
      ledger_sum.owner, ledger_sum.bucket, s.created_at, s.entry_id, until_time, until_id) e
  ) tail
$$;
