-- Additions with terms of their own, and what is left of each addition.

create type weir_private.grant_terms as (
  expires_at timestamptz,
  priority integer,
  starts_at timestamptz,
  category text
);

-- Null if none is given.
create function weir_private.terms_of(
  expires_at timestamptz, priority integer, starts_at timestamptz, category text
) returns weir_private.grant_terms language plpgsql as $$
declare
  v_terms weir_private.grant_terms;
begin
  if (expires_at, priority, starts_at, category) is null then
    return null;
  elsif category in ('allowance', 'expired', 'overage') then
    perform weir_private.bad_argument(
      'invalid_category', format('reports use the name %s, so it cannot be a category', category),
      '{"argument": "category"}');
  end if;
  v_terms.expires_at := expires_at;
  v_terms.priority := weir_private.valid_number('priority', coalesce(priority, 50), 0, 100);
  if starts_at is not null then
    v_terms.starts_at := weir_private.valid_instant('starts_at', starts_at);
  end if;
  if category is not null then
    v_terms.category := weir_private.valid_name('category', category);
  end if;
  return v_terms;
end
$$;

-- Adds the amount now, or schedules it under the account's next id.
create function weir_private.post_addition(
  account weir_private.account, amount bigint, description text, metadata jsonb,
  terms weir_private.grant_terms
) returns weir_private.account language plpgsql as $$
declare
  v_grant_id bigint;
begin
  if terms.expires_at is not null then
    perform weir_private.valid_future('expires_at', terms.expires_at, account.at);
  end if;
  if terms.expires_at <= terms.starts_at then
    perform weir_private.bad_argument(
      'invalid_range', 'expires_at must be after starts_at', '{"argument": "expires_at"}');
  elsif terms.starts_at > account.at then
    amount := weir_private.valid_limit('amount', amount);
    insert into weir_private.scheduled_credits (
      owner, addition_id, bucket, amount, is_waiting, created_at, starts_at, expires_at, priority,
      category, description, metadata)
    values (
      account.owner, account.next_id, account.bucket, amount, true, account.at, terms.starts_at,
      terms.expires_at, terms.priority, terms.category, description, metadata);
    perform weir_private.note_grant(account.owner, account.bucket, due_at => terms.starts_at);
    account.next_id := account.next_id + 1;
    return account;
  elsif weir_private.needs_grant(terms.expires_at, terms.priority, terms.category) then
    v_grant_id := account.next_id;
    perform weir_private.open_grant(account, terms.expires_at, terms.priority, terms.category);
  end if;

  account := weir_private.post_entry(
    account, 'add', amount, description, metadata, grant_id => v_grant_id,
    extras => weir_private.new_extras(expires_at => terms.expires_at, category => terms.category));
  if v_grant_id is not null and (account.balance < amount or account.rules is not null) then
    perform weir_private.cover_debt(account, v_grant_id);
  end if;
  return account;
end
$$;

create function weir_private.is_addition(kind text, amount bigint, refers_to bigint) returns boolean
language sql immutable
return amount > 0 and kind not in ('refund', 'expiry', 'overage')
  and (kind <> 'allowance' or refers_to is null);

-- An owner's additions, of one bucket or of all, as they are now. Credit that has no grant is spent
-- oldest first, so what the bucket has of it belongs to the newest such additions.
create function weir_private.additions_of(owner text, of_bucket text default null)
returns table (
  entry_id bigint, bucket text, amount bigint, remaining bigint, expires_at timestamptz,
  description text, metadata jsonb, created_at timestamptz, priority integer, category text,
  starts_at timestamptz
) language plpgsql stable security definer set search_path = pg_catalog, pg_temp
:planned_afresh as $$
#variable_conflict use_column
declare
  v_steps weir_private.step[] := array(select s from weir_private.unrecorded_steps(owner) s);
begin
  return query
  with entries as (
    select e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.category,
           g.priority, g.expires_at, g.remaining, (
             select coalesce(sum(r.amount), 0) from weir_private.credit_entries r
             where r.owner = additions_of.owner and r.refers_to = e.entry_id
               and r.kind = case e.kind when 'allowance' then 'allowance' else 'revoke' end
           ) as adjusted, e.kind = 'allowance' as is_allowance
    from weir_private.credit_entries e
    left join weir_private.credit_grants g on g.owner = e.owner and g.grant_id = e.entry_id
    where e.owner = additions_of.owner and (of_bucket is null or e.bucket = of_bucket)
      and weir_private.is_addition(e.kind, e.amount, e.refers_to)
    union all
    select s.entry_id, s.bucket, s.amount, c.description, c.metadata, s.at, c.category, c.priority,
           null, case when s.grant_id is not null then 0 end, 0, s.kind = 'allowance'
    from unnest(v_steps) s
    left join weir_private.scheduled_credits c
      on c.owner = additions_of.owner and c.addition_id = s.addition_id
    where (s.kind = 'add' or s.entry_id = s.grant_id) and s.bucket = coalesce(of_bucket, s.bucket)
  ), additions as (
    select e.*, e.remaining + coalesce(due.change, 0) as in_grant,
           e.amount + e.adjusted + coalesce(due.adjusted, 0) as size,
           greatest(e.expires_at, due.expires_at) as ends_at
    from entries e left join (
      select s.grant_id, sum(s.amount) filter (where s.entry_id is not null) as change,
             sum(s.amount) filter (where s.kind = 'allowance' and s.entry_id <> s.grant_id)
               as adjusted,
             max(s.expires_at) as expires_at
      from unnest(v_steps) s group by s.grant_id
    ) due on due.grant_id = e.entry_id
  ), balances as materialized (
    select b.bucket, l.balance + (
      select coalesce(sum(s.amount), 0) from unnest(v_steps) s
      where s.bucket = b.bucket and weir_private.is_entry(s.kind)) - b.in_grants as lasting
    from (select a.bucket, coalesce(sum(a.in_grant), 0) as in_grants from additions a group by 1) b,
         weir_private.ledger_sum(additions_of.owner, b.bucket) l
  )
  select a.entry_id, a.bucket collate "default",
         (case when a.is_allowance then a.size else a.amount end)::bigint,
         coalesce(a.in_grant, greatest(0, a.size + least(0, b.lasting - sum(a.size) filter (
           where a.in_grant is null) over (partition by a.bucket order by a.entry_id desc)
         )))::bigint,
         nullif(a.ends_at, 'infinity'), a.description, a.metadata, a.created_at,
         coalesce(a.priority, 50), a.category, a.created_at
  from additions a join balances b on b.bucket = a.bucket
  union all
  select c.addition_id, c.bucket collate "default", c.amount, 0, c.expires_at, c.description,
         c.metadata, c.created_at, c.priority, c.category, c.starts_at
  from weir_private.scheduled_credits c
  where c.owner = additions_of.owner and c.bucket = coalesce(of_bucket, c.bucket) and c.is_waiting
    and c.addition_id <> all (array(
      select s.addition_id from unnest(v_steps) s where s.kind = 'add'));
end
$$;

create view weir.credit_grants as
select
  owner, (a).entry_id, (a).bucket collate "C" as bucket, (a).amount, (a).remaining, (a).expires_at,
  (a).description, (a).metadata, (a).created_at, (a).priority, (a).category, (a).starts_at
from (select owner, weir_private.additions_of(owner) as a from weir_private.credit_owners) as owned;

comment on view weir.credit_grants is
'Every addition, with what is left of it now. `expires_at` is null if it does not expire. One whose
`starts_at` is still to come has nothing remaining yet.';
