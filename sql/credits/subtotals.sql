-- A balance is the last subtotal plus the entries after it, which keeps its cost flat.
-- The planner inlines these SQL functions into the queries that use them.

create function weir_private.subtotal_spacing() returns integer
language sql immutable
return 8;

-- The last subtotal up to a place in the ledger, or a zero before the first entry.
create function weir_private.last_subtotal(
  owner text, bucket text, until_time timestamptz, until_id bigint
) returns table (created_at timestamptz, entry_id bigint, balance bigint)
language sql stable as $$
  (select s.created_at, s.entry_id, s.balance
   from weir_private.credit_subtotals s
   where s.owner = last_subtotal.owner and s.bucket = last_subtotal.bucket
     and (s.created_at, s.entry_id) <= (until_time, until_id)
   order by s.created_at desc, s.entry_id desc
   limit 1)
  union all
  select '-infinity', 0, 0
  limit 1
$$;

-- The sum of a bucket's entries up to a place, and how many of them no subtotal covers.
create function weir_private.ledger_sum(
  owner text, bucket text,
  until_time timestamptz default 'infinity', until_id bigint default 9223372036854775807
) returns table (balance bigint, uncovered bigint)
language sql stable as $$
  select coalesce(s.balance + tail.total, s.balance)::bigint, tail.entries
  from weir_private.last_subtotal(owner, bucket, until_time, until_id) s
  cross join lateral (
    select sum(e.amount) as total, count(*) as entries
    from weir_private.credit_entries e
    where e.owner = ledger_sum.owner and e.bucket = ledger_sum.bucket
      and (e.created_at, e.entry_id) > (s.created_at, s.entry_id)
      and (e.created_at, e.entry_id) <= (until_time, until_id)
  ) tail
$$;

-- Adds the subtotals that the bucket lacks, however many. The caller holds the owner's lock.
create function weir_private.append_subtotals(owner text, bucket text) returns void
language plpgsql as $$
begin
  insert into weir_private.credit_subtotals (owner, bucket, created_at, entry_id, balance)
  select append_subtotals.owner, append_subtotals.bucket,
         tail.created_at, tail.entry_id, s.balance + tail.total
  from weir_private.last_subtotal(
    append_subtotals.owner, append_subtotals.bucket, 'infinity', 9223372036854775807) s
  cross join lateral (
    select e.created_at, e.entry_id, sum(e.amount) over in_order as total,
           count(*) over in_order as place
    from weir_private.credit_entries e
    where e.owner = append_subtotals.owner and e.bucket = append_subtotals.bucket
      and (e.created_at, e.entry_id) > (s.created_at, s.entry_id)
    window in_order as (order by e.created_at, e.entry_id rows unbounded preceding)
  ) tail
  where tail.place % weir_private.subtotal_spacing() = 0;
end
$$;
