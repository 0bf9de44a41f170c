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
    v_time := coalesce(
      (select d.created_at from weir_private.due_entries(v_owner) d where d.entry_id = v_id),
      (weir_private.find_entry(v_owner, v_id)).created_at);
  end if;

  return query
  with due as materialized (
    select * from weir_private.due_entries(v_owner) d where d.bucket = v_bucket
  ), stored as (
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first is not true
       and (e.created_at, e.entry_id) > (v_time, v_id)
     order by e.created_at, e.entry_id limit v_count)
    union all
    (select e.* from weir_private.credit_entries e
     where e.owner = v_owner and e.bucket = v_bucket and newest_first
       and (e.created_at, e.entry_id) < (v_time, v_id)
     order by e.created_at desc, e.entry_id desc limit v_count)
  ), page as (
    select * from (
      select s.entry_id, s.amount, s.kind, s.description, s.metadata, s.created_at, s.spender
      from stored s
      union all
      select d.entry_id, d.amount, d.kind, d.description, d.metadata, d.created_at, null from due d
      where v_id = 0 or case when newest_first then d.entry_id < v_id else d.entry_id > v_id end
    ) p order by case when newest_first then -p.entry_id else p.entry_id end limit v_count
  ), opening as materialized (
    select ledger.balance + (
      select coalesce(sum(d.amount), 0) from due d where d.entry_id < first.entry_id) as balance
    from (select min(p.created_at), min(p.entry_id) from page p) first (created_at, entry_id),
         weir_private.ledger_sum(v_owner, v_bucket, first.created_at, first.entry_id - 1) ledger
  )
  select p.entry_id, v_bucket collate "default", p.amount,
         (opening.balance + sum(p.amount) over (order by p.entry_id))::bigint,
         p.kind, p.description, p.metadata, p.created_at, p.spender collate "default"
  from page p, opening
  order by case when newest_first then -p.entry_id else p.entry_id end;
end
$$;

comment on function weir.credit_statement is
'A page of a bucket''s entries with a running balance. For the next page, pass the last line''s id
as `after_entry_id`.';
