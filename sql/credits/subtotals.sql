-- A balance is the last subtotal plus the entries after it, which keeps its cost flat.
-- The planner inlines these SQL functions into the queries that use them.

-- How many entries of a bucket lie between one subtotal and the next.
create function weir_private.subtotal_spacing() returns integer
language sql immutable
return 8;

-- A bucket's subtotals, newest first.
create function weir_private.subtotals(owner text, bucket text)
returns setof weir_private.credit_subtotals language sql stable as $$
  select * from weir_private.credit_subtotals s
  where s.owner = subtotals.owner and s.bucket = subtotals.bucket
  order by s.created_at desc, s.entry_id desc
$$;

-- The entries after a subtotal, or if that is null, all of them.
create function weir_private.entries_after(
  owner text, bucket text, after_time timestamptz, after_id bigint
) returns setof weir_private.credit_entries language sql stable as $$
  select * from weir_private.credit_entries e
  where e.owner = entries_after.owner and e.bucket = entries_after.bucket
    and (e.created_at, e.entry_id) > (coalesce(after_time, '-infinity'), coalesce(after_id, 0))
$$;

-- The sum of a bucket's entries up to a place, and how many of them no subtotal covers.
create function weir_private.ledger_sum(
  owner text, bucket text,
  until_time timestamptz default 'infinity', until_id bigint default 9223372036854775807
) returns table (balance bigint, uncovered bigint)
language sql stable as $$
  select (coalesce(s.balance, 0) + coalesce(tail.total, 0))::bigint, tail.entries
  from (select) nothing
  left join lateral (
    select * from weir_private.subtotals(owner, bucket) s
    where (s.created_at, s.entry_id) <= (until_time, until_id) limit 1
  ) s on true
  cross join lateral (
    select sum(e.amount) as total, count(*) as entries
    from weir_private.entries_after(ledger_sum.owner, ledger_sum.bucket, s.created_at, s.entry_id) e
    where (e.created_at, e.entry_id) <= (until_time, until_id)
  ) tail
$$;
