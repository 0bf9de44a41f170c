create type weir.statement_line as (
  entry_id bigint,
  bucket text,
  amount bigint,
  balance bigint,
  kind text,
  description text,
  metadata jsonb,
  created_at timestamptz,
  spender text[]
);

comment on type weir.statement_line is 'An entry, with the balance that it left.';

create function weir.credit_statement(
  owner text,
  bucket text default 'default',
  after_entry_id bigint default null,
  max_entries integer default 100,
  newest_first boolean default false
) returns setof weir.statement_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp :planned_afresh as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_count bigint := weir_private.valid_number('max_entries', coalesce(max_entries, 100), 1, 10000);
  v_time timestamptz := case when newest_first then 'infinity'::timestamptz else '-infinity' end;
  v_id bigint := coalesce(after_entry_id, 0);
begin
  if v_id <> 0 then
    v_time := (weir_private.find_entry(v_owner, v_id)).created_at;
  end if;

  return query
  with page as (
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first is not true
       and (e.created_at, e.entry_id) > (v_time, v_id)
     order by e.created_at, e.entry_id limit v_count)
    union all
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first
       and (e.created_at, e.entry_id) < (v_time, v_id)
     order by e.created_at desc, e.entry_id desc limit v_count)
  ), opening as materialized (
    select ledger.balance
    from (select min(p.created_at), min(p.entry_id) from page p) first (created_at, entry_id),
         weir_private.ledger_sum(v_owner, v_bucket, first.created_at, first.entry_id - 1) ledger
  )
  select p.entry_id, p.bucket collate "default", p.amount,
         (opening.balance + sum(p.amount) over (order by p.entry_id))::bigint,
         p.kind, p.description, p.metadata, p.created_at, p.spender collate "default"
  from page p, opening
  order by case when newest_first then -p.entry_id else p.entry_id end;
end
$$;

comment on function weir.credit_statement is
'A page of a bucket''s entries with a running balance. For the next page, pass the last line''s id
as `after_entry_id`. An expiry or a renewal gets its line with the owner''s next write.';
