-- Installs pgweir. Made from sql/ by `make migration`; do not edit.

-- The whole schema. Each subject depends only on those above it.
create schema weir;
comment on schema weir is 'pgweir: public functions, types and views.';

-- `pgweir migrate` makes this one first, to keep its bookkeeping in.
create schema if not exists weir_private;
comment on schema weir_private is 'pgweir: tables and helpers. Grant nothing here.';

create table weir_private.schema_versions (
  version integer primary key,
  applied_at timestamptz not null default now()
);

create function weir.schema_version() returns integer
language sql stable security definer set search_path = pg_catalog, pg_temp
as $$ select max(version) from weir_private.schema_versions $$;

comment on function weir.schema_version is 'The number of the last migration applied.';

-- Every error of ours goes through here: a sentence for people as MESSAGE, and for programs a JSON
-- DETAIL with `code` and the figures.
create function weir_private.fail(state text, code text, message text, figures jsonb default '{}')
returns void language plpgsql as $$
begin
  raise exception using
    errcode = state, message = message, detail = figures || jsonb_build_object('code', code);
end
$$;

create function weir_private.bad_argument(code text, message text, figures jsonb default '{}')
returns void language sql as $$ select weir_private.fail('22023', code, message, figures) $$;

-- Users' text inside a message: quoted, with control characters escaped, and cut to a sane length.
create function weir_private.quoted(value text) returns text
language sql stable
return coalesce(
  to_json(case when length(value) > 250 then left(value, 250) || '...' else value end)::text, 'null'
);

-- For work that waits for other writers and then counts what they wrote, which an older snapshot
-- would miss.
create function weir_private.require_read_committed(action text) returns void
language sql as $$
  select weir_private.bad_argument(
    'needs_read_committed', format('%s needs a READ COMMITTED transaction', action))
  where current_setting('transaction_isolation') in ('repeatable read', 'serializable')
$$;

-- The only source of time. Read it once per call, after the lock is held. pgweir.testing replaces
-- this function; there is no setting that fakes it, because any role could set one.
create function weir_private.now() returns timestamptz
language sql volatile
return clock_timestamp();

-- Plain `+` follows the connection's TimeZone, where a day may last 23 or 25 hours.
create function weir_private.add_utc(instant timestamptz, duration interval) returns timestamptz
language sql immutable
return timezone('UTC', timezone('UTC', instant) + duration);

-- An instant as ISO 8601 in UTC, for messages and JSON, whatever TimeZone and DateStyle say.
create function weir_private.utc_text(instant timestamptz) returns text
language sql stable
return to_char(timezone('UTC', instant), 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"');

create function weir_private.duration_text(duration interval) returns text
language sql stable set intervalstyle = 'postgres'
return duration::text;

-- Each valid_ function returns its value or raises, so it is used in an assignment:
--   owner := weir_private.valid_key('owner', owner);
-- The planner inlines them, which leaves one comparison on the usual path. The reject_ functions
-- are declared immutable to keep that so; they never return.

create function weir_private.reject_null(argument text) returns void
language sql as $$
  select weir_private.bad_argument(
    'missing_argument', format('%s must not be null', argument),
    jsonb_build_object('argument', argument))
$$;

create function weir_private.reject_text(argument text, value text, kind text, max_length integer)
returns text language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value = '' then
    perform weir_private.bad_argument(
      kind || '_empty', format('%s must not be empty', argument),
      jsonb_build_object('argument', argument));
  end if;
  perform weir_private.bad_argument(
    kind || '_too_long',
    format('%s has %s characters; the limit is %s', argument, length(value), max_length),
    jsonb_build_object('argument', argument, 'length', length(value), 'max_length', max_length));
  return null;
end
$$;

create function weir_private.valid_key(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 250 then value
  else weir_private.reject_text(argument, value, 'key', 250)
end;

create function weir_private.valid_name(argument text, value text) returns text
language sql immutable
return case
  when length(value) between 1 and 64 then value
  else weir_private.reject_text(argument, value, 'name', 64)
end;

-- Optional free text, such as a description.
create function weir_private.valid_text(argument text, value text, max_length integer) returns text
language sql immutable
return case
  when length(value) > max_length then weir_private.reject_text(argument, value, 'text', max_length)
  else value
end;

-- An optional document, measured as the JSON text that PostgreSQL prints for it.
create function weir_private.valid_document(argument text, value jsonb, max_bytes integer)
returns jsonb language plpgsql as $$
declare
  v_bytes integer := octet_length(value::text);
begin
  if v_bytes > max_bytes then
    perform weir_private.bad_argument(
      'document_too_large',
      format('%s has %s bytes; the limit is %s', argument, v_bytes, max_bytes),
      jsonb_build_object('argument', argument, 'bytes', v_bytes, 'max_bytes', max_bytes));
  end if;
  return value;
end
$$;

-- Years outside 1 to 9999 would not survive the trip to most clients.
create function weir_private.valid_instant(argument text, value timestamptz) returns timestamptz
language plpgsql as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  elsif value not between '0001-01-02 00:00+00' and '9999-12-31 00:00+00' then
    perform weir_private.bad_argument(
      'invalid_instant', format('%s must be between the years 1 and 9999', argument),
      jsonb_build_object('argument', argument));
  end if;
  return value;
end
$$;

create function weir_private.reject_number(argument text, value numeric, low bigint, high bigint)
returns bigint language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_' || argument,
    format('%s must be %s, not %s', argument,
           case when value < low then 'at least ' || low else 'at most ' || high end, value),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.valid_number(
  argument text, value bigint, low bigint, high bigint default 9223372036854775807
) returns bigint language sql immutable
return case
  when value between low and high then value
  else weir_private.reject_number(argument, value, low, high)
end;

create function weir_private.reject_duration(argument text, value interval) returns interval
language plpgsql immutable as $$
begin
  if value is null then
    perform weir_private.reject_null(argument);
  end if;
  perform weir_private.bad_argument(
    'invalid_duration',
    format('%s must be longer than zero and at most 1000 years, not %s',
           argument, weir_private.duration_text(value)),
    jsonb_build_object('argument', argument));
  return null;
end
$$;

create function weir_private.valid_duration(argument text, value interval) returns interval
language sql immutable
return case
  when value > interval '0' and value <= interval '1000 years' then value
  else weir_private.reject_duration(argument, value)
end;

-- For arguments that are JSON arrays of objects.

create function weir_private.valid_batch(argument text, items jsonb) returns jsonb
language plpgsql as $$
begin
  if items is null then
    perform weir_private.reject_null(argument);
  elsif jsonb_typeof(items) <> 'array' then
    perform weir_private.bad_argument('invalid_batch', format('%s must be a JSON array', argument));
  elsif jsonb_array_length(items) > 10000 then
    perform weir_private.bad_argument(
      'batch_too_large',
      format('%s has %s items; the limit is 10000', argument, jsonb_array_length(items)));
  end if;
  return items;
end
$$;

create function weir_private.reject_item(item jsonb, known_keys text[]) returns jsonb
language plpgsql immutable as $$
begin
  if jsonb_typeof(item) <> 'object' then
    perform weir_private.bad_argument('invalid_batch', 'it must be a JSON object');
  end if;
  perform weir_private.bad_argument(
    'unknown_key', format('unknown key %s', weir_private.quoted(key)))
  from jsonb_object_keys(item - known_keys) key;
  return null;
end
$$;

-- A misspelt key must not be dropped in silence.
create function weir_private.valid_item(item jsonb, known_keys text[]) returns jsonb
language sql immutable
return case
  when case when jsonb_typeof(item) = 'object' then item - known_keys = '{}' end then item
  else weir_private.reject_item(item, known_keys)
end;

-- Raises an item's error again, with the item's place in the batch, counted from 1. Errors from
-- PostgreSQL's own casts become bad arguments.
create function weir_private.fail_at(
  item text, place integer, state text, message text, detail text
) returns void language sql as $$
  select weir_private.fail(
    case when state like '22%' then '22023' else state end,
    coalesce(figures ->> 'code', 'invalid_value'),
    case when place is null then message else format('%s %s: %s', item, place, message) end,
    figures || jsonb_strip_nulls(jsonb_build_object('position', place)))
  from (select case when detail like '{"%' then detail else '{}' end::jsonb) as parsed (figures)
$$;

create table weir_private.settings (
  only_row boolean primary key default true constraint settings_has_one_row check (only_row),
  max_reason_length integer not null default 1000,
  rate_key_prefix text not null default 'weir'
);

insert into weir_private.settings (only_row) values (true);

create view weir.settings as
select max_reason_length, rate_key_prefix from weir_private.settings;

comment on view weir.settings is 'What weir.configure has set.';

create function weir.configure(
  max_reason_length integer default null,
  rate_key_prefix text default null
) returns weir.settings
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_settings weir.settings;
begin
  if max_reason_length not between 1 and 100000 then
    perform weir_private.bad_argument(
      'invalid_setting', 'max_reason_length must be between 1 and 100000');
  end if;

  update weir_private.settings s
  set max_reason_length = coalesce(configure.max_reason_length, s.max_reason_length),
      rate_key_prefix = weir_private.valid_name(
        'rate_key_prefix', coalesce(configure.rate_key_prefix, s.rate_key_prefix))
  returning s.max_reason_length, s.rate_key_prefix into v_settings;
  return v_settings;
end
$$;

comment on function weir.configure is
'Sets the longest reason that a lifecycle call accepts, and the prefix of the rate limit keys that
transitions use. What is left out stays as it was. Returns the settings.';

create function weir_private.valid_reason(reason text) returns text
language sql stable as $$
  select weir_private.valid_text('reason', reason, s.max_reason_length) from weir_private.settings s
$$;

-- For statement triggers BEFORE UPDATE OR DELETE OR TRUNCATE. It stops the table's owner too.
create function weir_private.refuse_rewrite() returns trigger
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  perform weir_private.fail(
    'WR106', 'append_only', format('%s is append-only: %s is not allowed', tg_table_name, tg_op),
    jsonb_build_object('table', tg_table_name, 'operation', tg_op));
  return null;
end
$$;

-- A role holds a level if it may execute that level's marker. Keeping levels in PostgreSQL's own
-- grants makes them follow role membership, renames, DROP OWNED and pg_dump.
create function weir_private.level_read() returns text language sql return 'read';
create function weir_private.level_use() returns text language sql return 'use';
create function weir_private.level_manage() returns text language sql return 'manage';

-- For arguments that ask more than their function does, such as overdraft. A definer cannot see who
-- called it, so the public function is an invoker that passes current_user down.
create function weir_private.require_manage(caller name, action text) returns void
language plpgsql as $$
begin
  if not has_function_privilege(caller, 'weir_private.level_manage()', 'execute') then
    perform weir_private.fail(
      '42501', 'access_denied',
      format('role %s needs the manage level to %s', weir_private.quoted(caller), action),
      jsonb_build_object('role', caller, 'level', 'manage'));
  end if;
end
$$;

-- A key may be repeated only with the request that first used it.
create function weir_private.require_same_request(idempotency_key text, first jsonb, repeat jsonb)
returns void language plpgsql as $$
begin
  if first <> repeat then
    perform weir_private.fail(
      'WR101', 'idempotency_conflict',
      format('idempotency key %s was first used for another request: %s',
             weir_private.quoted(idempotency_key), first),
      jsonb_build_object('idempotency_key', idempotency_key, 'first', first, 'repeat', repeat));
  end if;
end
$$;


-- Every key here starts with the owner, and ids come from the owner's version counter, so that the
-- tables can be distributed by owner. Keys use the "C" collation: exact, and cheap to compare.

-- The lock row. It is never deleted, since an old snapshot would then not notice later writers.
create table weir_private.credit_owners (
  owner text collate "C" constraint credit_owners_pkey primary key,
  version bigint not null
) with (fillfactor = 50);

-- The one source of truth. Ids and times rise together, so (created_at, entry_id) is ledger order.
create table weir_private.credit_entries (
  entry_id bigint not null,
  amount bigint not null,
  created_at timestamptz not null,
  owner text collate "C" not null,
  bucket text collate "C" not null,
  kind text not null,
  description text,
  metadata jsonb,
  expires_at timestamptz,  -- of an expiring addition
  refers_to bigint,        -- the deduction, addition or hold concerned, or a transfer's other entry
  other_owner text,        -- of a transfer
  primary key (owner, entry_id)
);

create index credit_entries_in_order
on weir_private.credit_entries (owner, bucket, created_at, entry_id);

create index credit_entries_reversals
on weir_private.credit_entries (owner, refers_to) where refers_to is not null;

create trigger append_only before update or delete or truncate on weir_private.credit_entries
for each statement execute function weir_private.refuse_rewrite();

-- A cache: the sum of a bucket's entries up to and including one. Deleting rows changes no answer.
create table weir_private.credit_subtotals (
  entry_id bigint not null,
  created_at timestamptz not null,
  balance bigint not null,
  owner text collate "C" not null,
  bucket text collate "C" not null,
  primary key (owner, bucket, created_at, entry_id)
);

-- What each idempotency key asked for, and the answer it got.
create table weir_private.credit_requests (
  owner text collate "C" not null,
  idempotency_key text collate "C" not null,
  request jsonb not null,
  result jsonb not null,
  primary key (owner, idempotency_key)
);

create trigger append_only before update or delete or truncate on weir_private.credit_requests
for each statement execute function weir_private.refuse_rewrite();

-- In both tables of settings, null leaves the choice to the next less specific row.
create table weir_private.credit_defaults (
  bucket text collate "C" constraint credit_defaults_pkey primary key,  -- '' for every bucket
  minimum_balance bigint,
  allow_overdraft boolean
);

create table weir_private.credit_owner_settings (
  owner text collate "C" not null,
  bucket text collate "C" not null,
  minimum_balance bigint,
  allow_overdraft boolean,
  constraint credit_owner_settings_pkey primary key (owner, bucket)
);

-- Additions that expire. `remaining` is derived: it is the sum of the grant's draws.
create table weir_private.credit_grants (
  owner text collate "C" not null,
  grant_id bigint not null,  -- the entry that added it
  bucket text collate "C" not null,
  expires_at timestamptz not null,
  remaining bigint not null constraint grant_is_not_overdrawn check (remaining >= 0),
  live boolean generated always as (remaining > 0) stored,  -- so that most draws are HOT updates
  primary key (owner, grant_id)
) with (fillfactor = 80);

create index credit_grants_live on weir_private.credit_grants (owner, expires_at) where live;
create index credit_grants_due on weir_private.credit_grants (expires_at) where live;

-- What an entry took from a grant (negative) or gave to it.
create table weir_private.credit_draws (
  owner text collate "C" not null,
  entry_id bigint not null,
  grant_id bigint not null,
  covers_debt boolean not null,
  amount bigint not null,
  primary key (owner, entry_id, grant_id, covers_debt)
);

create trigger append_only before update or delete or truncate on weir_private.credit_draws
for each statement execute function weir_private.refuse_rewrite();

create table weir_private.credit_holds (
  owner text collate "C" not null,
  hold_id bigint not null,
  bucket text collate "C" not null,
  amount bigint not null constraint hold_is_positive check (amount > 0),
  description text,
  metadata jsonb,
  created_at timestamptz not null,
  expires_at timestamptz not null,
  captured bigint,   -- null until the hold is settled; 0 for a release
  settlement jsonb,  -- the answer that a repeat gets
  primary key (owner, hold_id)
);

create index credit_holds_open
on weir_private.credit_holds (owner, expires_at) where captured is null;

-- The part of a grant that a hold has set aside. It outlives the grant's date until the hold ends.
create table weir_private.credit_pins (
  owner text collate "C" not null,
  grant_id bigint not null,
  hold_id bigint not null,
  amount bigint not null,
  held_until timestamptz not null,
  primary key (owner, grant_id, hold_id)
);

create index credit_pins_by_hold on weir_private.credit_pins (owner, hold_id);

-- Takes the owner's lock, and returns the first of `ids` new ids. Updating the row, not just
-- locking it, makes a rival with an older snapshot fail with 40001 rather than decide on it.
create function weir_private.lock_owner(owner text, ids bigint default 1) returns bigint
language plpgsql as $$
declare
  v_version bigint;
begin
  update weir_private.credit_owners o set version = o.version + ids
  where o.owner = lock_owner.owner
  returning o.version into v_version;

  if not found then
    insert into weir_private.credit_owners as o values (lock_owner.owner, ids)
    on conflict on constraint credit_owners_pkey do update set version = o.version + ids
    returning o.version into v_version;
  end if;
  return v_version - ids + 1;
end
$$;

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

-- How entries draw on expiring grants. Credit that does not expire needs no tracking: it is the
-- balance less what the grants have left. The caller holds the owner's lock throughout.

-- A bucket's grants with credit left. `free` leaves out what open holds have pinned.
create function weir_private.live_grants(owner text, bucket text, at timestamptz)
returns table (grant_id bigint, expires_at timestamptz, remaining bigint, free bigint)
language sql stable as $$
  select g.grant_id, g.expires_at, g.remaining, greatest(g.remaining - pins.total, 0)::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select coalesce(sum(p.amount), 0) as total from weir_private.credit_pins p
    where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at
  ) pins
  where g.owner = live_grants.owner and g.bucket = live_grants.bucket and g.live
$$;

-- The same grants laid end to end in spending order, soonest expiry first. Each covers a stretch of
-- the line, and spending some amount takes whatever lies under it.
create function weir_private.grants_in_line(
  owner text, bucket text, at timestamptz, pinned_too boolean default false
) returns table (grant_id bigint, starts numeric, ends numeric)
language sql stable as $$
  select g.grant_id, sum(size) over in_line - size, sum(size) over in_line
  from weir_private.live_grants(owner, bucket, at) g,
       lateral (select case when pinned_too then g.remaining else g.free end) usable (size)
  where size > 0
  window in_line as (order by g.expires_at, g.grant_id rows unbounded preceding)
$$;

-- The only way that a grant's `remaining` changes.
create function weir_private.record_draws(draws weir_private.credit_draws[]) returns void
language plpgsql as $$
begin
  insert into weir_private.credit_draws select * from unnest(draws);

  update weir_private.credit_grants g
  set remaining = g.remaining + d.total
  from (select owner, grant_id, sum(amount) as total from unnest(draws) group by owner, grant_id) d
  where g.owner = d.owner and g.grant_id = d.grant_id;
end
$$;

-- Takes the deductions from `first_entry_id` on out of the free grants, as far as those reach.
create function weir_private.draw_on_grants(
  owner text, bucket text, first_entry_id bigint, at timestamptz
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select (e.owner, e.entry_id, g.grant_id, false,
            greatest(e.starts, g.starts) - least(e.ends, g.ends))::weir_private.credit_draws
    from (
      select e.owner, e.entry_id,
             e.amount - sum(e.amount) over in_line as starts, -sum(e.amount) over in_line as ends
      from weir_private.credit_entries e
      where e.owner = draw_on_grants.owner and e.bucket = draw_on_grants.bucket
        and (e.created_at, e.entry_id) >= (at, first_entry_id) and e.amount < 0
      window in_line as (order by e.created_at, e.entry_id rows unbounded preceding)
    ) e
    join weir_private.grants_in_line(draw_on_grants.owner, bucket, at) g
      on g.starts < e.ends and e.starts < g.ends));
end
$$;

-- Keeps the grants from holding more than the balance, which is why expiry can never overdraw.
-- So a new grant first repays debt, and an overdraft uses up pinned credit before it makes any.
create function weir_private.cover_debt(
  owner text, bucket text, entry_id bigint, balance bigint, at timestamptz
) returns void language plpgsql as $$
declare
  v_debt numeric;
begin
  select sum(g.remaining) - greatest(balance, 0) into v_debt
  from weir_private.live_grants(owner, bucket, at) g;

  if v_debt > 0 then
    perform weir_private.record_draws(array(
      select (owner, entry_id, g.grant_id, true,
              g.starts - least(g.ends, v_debt))::weir_private.credit_draws
      from weir_private.grants_in_line(owner, bucket, at, pinned_too => true) g
      where g.starts < v_debt));
  end if;
end
$$;

create function weir_private.open_grant(
  owner text, bucket text, entry_id bigint, amount bigint, expires_at timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_grants (owner, grant_id, bucket, expires_at, remaining)
  values (owner, entry_id, bucket, expires_at, 0);

  perform weir_private.record_draws(
    array[(owner, entry_id, entry_id, false, amount)::weir_private.credit_draws]);
end
$$;

-- Credit that has expired by `at` but has no entry yet. Readers subtract it; writers record it.
-- A grant shrinks to what holds have pinned at its own date, and again as each of those holds ends.
create function weir_private.due_expiries(owner text, at timestamptz)
returns table (bucket text, grant_id bigint, expired_at timestamptz, amount bigint)
language sql stable as $$
  select g.bucket, g.grant_id, step.instant, step.amount::bigint
  from weir_private.credit_grants g
  cross join lateral (
    select instant, lag(kept, 1, g.remaining::numeric) over (order by instant) - kept as amount
    from (
      select instant, least(g.remaining, sum(freed) over ()
                                         - sum(freed) over (order by instant)) as kept
      from (
        select g.expires_at, 0
        union all
        select p.held_until, sum(p.amount) from weir_private.credit_pins p
        where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > g.expires_at
        group by p.held_until
      ) ends (instant, freed)
    ) shrinking
  ) step
  where g.owner = due_expiries.owner and g.live and g.expires_at <= at
    and step.instant <= at and step.amount > 0
$$;

-- Appends the owner's due expiries, in all buckets, and says whether there were any. Every write
-- does this first, so an entry can bear the instant of the expiry itself and times still rise.
create function weir_private.record_expiries(owner text, not_before timestamptz, at timestamptz)
returns boolean language plpgsql as $$
declare
  v_count bigint := (select count(*) from weir_private.due_expiries(owner, at));
  v_first_id bigint;
  v_draws weir_private.credit_draws[];
  v_buckets text[];
begin
  if v_count = 0 then
    return false;
  end if;
  v_first_id := weir_private.lock_owner(owner, v_count);

  with entries as (
    insert into weir_private.credit_entries as e
      (owner, entry_id, bucket, amount, kind, created_at, refers_to)
    select record_expiries.owner,
           v_first_id - 1 + row_number() over (order by d.expired_at, d.grant_id),
           d.bucket, -d.amount, 'expiry', greatest(d.expired_at, not_before), d.grant_id
    from weir_private.due_expiries(record_expiries.owner, at) d
    returning e.bucket,
              (e.owner, e.entry_id, e.refers_to, false, e.amount)::weir_private.credit_draws
  )
  select array_agg(draw), array_agg(distinct bucket) into v_draws, v_buckets
  from entries as recorded (bucket, draw);

  perform weir_private.record_draws(v_draws);
  perform weir_private.append_subtotals(owner, bucket) from unnest(v_buckets) bucket;
  return true;
end
$$;

-- All that a decision needs to know about one bucket of one owner.
create type weir_private.account as (
  owner text collate "C",
  bucket text collate "C",
  next_id bigint,          -- for this call's entry or hold; null if the owner is not locked
  at timestamptz,          -- this call's time, never before the owner's last entry
  balance bigint,
  available bigint,        -- the balance less open holds
  minimum_balance bigint,
  allow_overdraft boolean,
  uncovered bigint,        -- entries since the last subtotal
  has_grants boolean       -- in any of the owner's buckets
);

create function weir_private.bucket_or_default(bucket text) returns text
language sql immutable
return case when bucket is null then 'default' else weir_private.valid_name('bucket', bucket) end;

create function weir_private.last_entry(owner text) returns setof weir_private.credit_entries
language sql stable as $$
  select * from weir_private.credit_entries e
  where e.owner = last_entry.owner order by e.entry_id desc limit 1
$$;

-- The account as the tables have it, with due expiries still in the balance.
create function weir_private.stored_account(
  owner text, bucket text, next_id bigint, now timestamptz
) returns setof weir_private.account language sql stable as $$
  select stored_account.owner, stored_account.bucket, next_id,
         greatest(now, (select created_at from weir_private.last_entry(stored_account.owner))),
         ledger.balance,
         (ledger.balance - (
           select coalesce(sum(h.amount), 0) from weir_private.credit_holds h
           where h.owner = stored_account.owner and h.bucket = stored_account.bucket
             and h.captured is null and h.expires_at > now))::bigint,
         coalesce(own.minimum_balance, shared.minimum_balance, everyone.minimum_balance, 0),
         coalesce(own.allow_overdraft, shared.allow_overdraft, everyone.allow_overdraft, false),
         ledger.uncovered,
         exists (select from weir_private.credit_grants g
                 where g.owner = stored_account.owner and g.live)
  from weir_private.ledger_sum(owner, bucket) ledger
  left join weir_private.credit_owner_settings own
    on own.owner = stored_account.owner and own.bucket = stored_account.bucket
  left join weir_private.credit_defaults shared on shared.bucket = stored_account.bucket
  left join weir_private.credit_defaults everyone on everyone.bucket = ''
$$;

-- Locks the owner, records what has expired, and reads the account. Every write starts here.
create function weir_private.open_account(owner text, bucket text, ids bigint default 1)
returns weir_private.account language plpgsql as $$
declare
  v_id bigint := weir_private.lock_owner(owner, ids);
  v_now timestamptz := weir_private.now();
  v_account weir_private.account;
begin
  select * into v_account from weir_private.stored_account(owner, bucket, v_id, v_now);

  if v_account.has_grants then
    if weir_private.record_expiries(
      owner, (select created_at from weir_private.last_entry(owner)), v_now
    ) then
      v_id := weir_private.lock_owner(owner, ids);
      select * into v_account from weir_private.stored_account(owner, bucket, v_id, v_now);
    end if;
  end if;
  return v_account;
end
$$;

-- The same account for a reader: one snapshot, no lock, no write.
create function weir_private.view_account(owner text, bucket text, now timestamptz)
returns weir_private.account language plpgsql stable as $$
declare
  v_account weir_private.account;
  v_expired bigint;
begin
  select * into v_account from weir_private.stored_account(owner, bucket, null, now);

  if v_account.has_grants then
    select coalesce(sum(d.amount), 0) into v_expired
    from weir_private.due_expiries(owner, now) d where d.bucket = v_account.bucket;
    v_account.balance := v_account.balance - v_expired;
    v_account.available := v_account.available - v_expired;
  end if;
  return v_account;
end
$$;

-- For writes that can leave credit in a grant past its date: it expires in the same call.
create function weir_private.balance_after_expiries(account weir_private.account) returns bigint
language plpgsql as $$
begin
  perform weir_private.record_expiries(account.owner, account.at, account.at);
  return (select balance from weir_private.ledger_sum(account.owner, account.bucket));
end
$$;

create function weir.configure_credits(
  minimum_balance bigint default null,
  allow_overdraft boolean default null,
  bucket text default null,
  owner text default null,
  unset text[] default null
) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_keep_minimum boolean := not coalesce('minimum_balance' = any (unset), false);
  v_keep_overdraft boolean := not coalesce('allow_overdraft' = any (unset), false);
begin
  if not unset <@ array['minimum_balance', 'allow_overdraft'] then
    perform weir_private.bad_argument(
      'unknown_setting', 'unset takes the names minimum_balance and allow_overdraft');
  end if;

  if owner is null then
    insert into weir_private.credit_defaults as s
    values (case when bucket is null then '' else weir_private.valid_name('bucket', bucket) end,
            minimum_balance, allow_overdraft)
    on conflict on constraint credit_defaults_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  else
    perform weir_private.lock_owner(weir_private.valid_key('owner', owner) collate "C");
    insert into weir_private.credit_owner_settings as s
    values (owner, weir_private.bucket_or_default(bucket), minimum_balance, allow_overdraft)
    on conflict on constraint credit_owner_settings_pkey do update set
      minimum_balance =
        coalesce(excluded.minimum_balance, case when v_keep_minimum then s.minimum_balance end),
      allow_overdraft =
        coalesce(excluded.allow_overdraft, case when v_keep_overdraft then s.allow_overdraft end);
  end if;
end
$$;

comment on function weir.configure_credits is
'Sets the overdraft guard for everyone, for a bucket, or for an owner''s bucket; the most specific
setting wins. What is left out stays as it was. `unset` names the settings to remove.';

create view weir.credit_settings as
select null as owner, nullif(bucket, '') as bucket, minimum_balance, allow_overdraft
from weir_private.credit_defaults
where minimum_balance is not null or allow_overdraft is not null
union all
select owner, bucket, minimum_balance, allow_overdraft
from weir_private.credit_owner_settings
where minimum_balance is not null or allow_overdraft is not null;

comment on view weir.credit_settings is
'What weir.configure_credits has set. A null owner or bucket means all of them.';

create type weir.credit_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean
);

comment on type weir.credit_result is
'`requested` is the signed change. `available` is what the bucket had when the guard decided, less
open holds. `balance` is what the call left. `entry_id` is null if no entry was written.';

-- The overdraft guard. `allow_overdraft` is the call's word, which beats the settings.
create function weir_private.passes_guard(
  account weir_private.account, change bigint, allow_overdraft boolean
) returns boolean language sql immutable
return change >= 0
  or coalesce(allow_overdraft, (account).allow_overdraft)
  or (account).available::numeric + change >= (account).minimum_balance;

create function weir_private.reject_overflow() returns bigint
language plpgsql as $$
begin
  perform weir_private.bad_argument(
    'balance_overflow', 'the change would take the balance out of the range of bigint');
  return null;
end
$$;

create function weir_private.checked_bigint(value numeric) returns bigint
language sql
return case
  when value between -9223372036854775808 and 9223372036854775807 then value::bigint
  else weir_private.reject_overflow()
end;

create function weir_private.credit_accepted(
  account weir_private.account, change bigint, entry_id bigint
) returns weir.credit_result language sql
return row(
  true, entry_id, change, (account).available, (account).minimum_balance,
  weir_private.checked_bigint((account).balance::numeric + change), false
)::weir.credit_result;

create function weir_private.credit_refused(account weir_private.account, change bigint)
returns weir.credit_result language sql immutable
return row(
  false, null, change, (account).available, (account).minimum_balance, (account).balance, false
)::weir.credit_result;

-- Why a change was refused, as a denial: `code`, `message` and the figures.
create function weir_private.shortfall(
  owner text, bucket text, requested numeric, available numeric, minimum_balance numeric
) returns jsonb language sql stable
return jsonb_build_object(
  'code', 'insufficient_credits',
  'message',
    format('insufficient credits for %s in bucket %s: tried to take %s, but %s is available',
           weir_private.quoted(owner), weir_private.quoted(bucket), -requested, available)
    || case when minimum_balance <> 0 then ' and the minimum is ' || minimum_balance else '' end,
  'owner', owner, 'bucket', bucket, 'requested', requested, 'available', available,
  'minimum_balance', minimum_balance);

create function weir_private.raise_shortfall(shortfall jsonb) returns void
language sql as $$
  select weir_private.fail(
    'WR001', shortfall ->> 'code', shortfall ->> 'message', shortfall - 'message')
$$;

-- A refusal in either of its forms: raised, or returned as a row.
create function weir_private.refuse_change(
  account weir_private.account, change bigint, raising boolean
) returns weir.credit_result language plpgsql as $$
begin
  if raising then
    perform weir_private.raise_shortfall(weir_private.shortfall(
      account.owner, account.bucket, change, account.available, account.minimum_balance));
  end if;
  return weir_private.credit_refused(account, change);
end
$$;

create function weir.check_deduction(
  owner text, amount bigint, bucket text default 'default', allow_overdraft boolean default null
) returns weir.credit_result
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_change bigint := -weir_private.valid_number('amount', amount, 1);
  v_account weir_private.account := weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now());
begin
  if weir_private.passes_guard(v_account, v_change, allow_overdraft) then
    return weir_private.credit_accepted(v_account, v_change, null);
  end if;
  return weir_private.credit_refused(v_account, v_change);
end
$$;

comment on function weir.check_deduction is
'What weir.try_deduct_credits would answer now. Takes no lock and writes nothing.';

-- A request is what a repeat must agree on: the operation, bucket and amount, and the other entry
-- or owner if there is one. The caller holds the owner's lock, so a key cannot be used twice.

create function weir_private.credit_request(
  operation text, bucket text, amount bigint, target text default null
) returns jsonb language sql stable
return jsonb_strip_nulls(jsonb_build_object(
  'operation', operation, 'bucket', bucket, 'amount', amount, 'target', target));

-- The key's first result, in the type of `shape` and marked as replayed; null if the key is new.
create function weir_private.replay(
  shape anyelement, owner text, idempotency_key text, request jsonb
) returns anyelement language plpgsql as $$
declare
  v_first weir_private.credit_requests;
begin
  select * into v_first from weir_private.credit_requests r
  where r.owner = replay.owner and r.idempotency_key = replay.idempotency_key;
  if not found then
    return null;
  end if;
  perform weir_private.require_same_request(idempotency_key, v_first.request, request);
  return jsonb_populate_record(shape, v_first.result || '{"replayed": true}');
end
$$;

create function weir_private.remember(owner text, idempotency_key text, request jsonb, result jsonb)
returns void language plpgsql as $$
begin
  if idempotency_key is not null then
    insert into weir_private.credit_requests values (owner, idempotency_key, request, result);
  end if;
end
$$;

-- What every write may carry besides its amount. Returns true or raises.
create function weir_private.valid_notes(description text, metadata jsonb, idempotency_key text)
returns boolean language sql
return (description is null
        or weir_private.valid_text('description', description, 1000) is not null)
  and (metadata is null or weir_private.valid_document('metadata', metadata, 16384) is not null)
  and (idempotency_key is null
       or weir_private.valid_key('idempotency_key', idempotency_key) is not null);

-- Appends one entry to an open account. The guard has had its say by now.
create function weir_private.append_entry(
  account weir_private.account,
  kind text,
  change bigint,
  description text,
  metadata jsonb,
  expires_at timestamptz default null,
  refers_to bigint default null,
  other_owner text default null
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result := weir_private.credit_accepted(account, change, account.next_id);
begin
  insert into weir_private.credit_entries values (
    account.next_id, change, account.at, account.owner, account.bucket, kind, description, metadata,
    expires_at, refers_to, other_owner);

  if account.uncovered >= weir_private.subtotal_spacing() - 1 then
    perform weir_private.append_subtotals(account.owner, account.bucket);
  end if;
  return v_result;
end
$$;

create function weir_private.append_grant(
  account weir_private.account, amount bigint, description text, metadata jsonb,
  expires_at timestamptz
) returns weir.credit_result language plpgsql as $$
declare
  v_result weir.credit_result;
begin
  if weir_private.valid_instant('expires_at', expires_at) <= account.at then
    perform weir_private.bad_argument(
      'already_expired', format('expires_at (%s) has passed', weir_private.utc_text(expires_at)));
  end if;

  v_result := weir_private.append_entry(account, 'add', amount, description, metadata, expires_at);
  perform weir_private.open_grant(
    account.owner, account.bucket, account.next_id, amount, expires_at);
  if account.balance < 0 then
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, v_result.balance, account.at);
  end if;
  return v_result;
end
$$;

-- Pays for the entry just appended out of the grants, soonest expiry first.
create function weir_private.spend_grants(account weir_private.account, balance bigint)
returns void language plpgsql as $$
begin
  perform weir_private.draw_on_grants(account.owner, account.bucket, account.next_id, account.at);
  if account.available < account.balance then  -- only holds keep a draw from reaching every grant
    perform weir_private.cover_debt(
      account.owner, account.bucket, account.next_id, balance, account.at);
  end if;
end
$$;

create function weir_private.find_entry(owner text, entry_id bigint)
returns weir_private.credit_entries language plpgsql as $$
declare
  v_entry weir_private.credit_entries;
begin
  entry_id := weir_private.valid_number('entry_id', entry_id, 1);
  select * into v_entry from weir_private.credit_entries e
  where e.owner = find_entry.owner and e.entry_id = find_entry.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'unknown_entry', format('%s has no entry %s', weir_private.quoted(owner), entry_id));
  end if;
  return v_entry;
end
$$;

create view weir.credit_entries as
select
  entry_id, owner, bucket, amount, kind, description, metadata, created_at,
  expires_at, refers_to, other_owner
from weir_private.credit_entries;

comment on view weir.credit_entries is
'The ledger. `kind` is add, deduct, modify, set, capture, refund, revoke, transfer or expiry.
`refers_to` is the hold captured, the deduction refunded, the addition that was revoked or expired,
or the entry of `other_owner` in a transfer.';

-- Add, deduct, modify and set: one function, which differs by how the amount is read.

create function weir_private.reject_zero() returns bigint
language plpgsql as $$
begin
  perform weir_private.bad_argument('invalid_amount', 'amount must not be zero');
  return null;
end
$$;

create function weir_private.valid_amount(operation text, amount bigint) returns bigint
language sql
return case
  when operation in ('add', 'deduct') then weir_private.valid_number('amount', amount, 1)
  when operation = 'set' then weir_private.valid_number('balance', amount, -9223372036854775808)
  when amount = 0 then weir_private.reject_zero()
  else weir_private.valid_number('amount', amount, -9223372036854775808)
end;

create function weir_private.change_credits(
  operation text, owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, expires_at timestamptz,
  caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_change bigint;
  v_result weir.credit_result;
begin
  amount := weir_private.valid_amount(operation, amount);
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));

  if idempotency_key is not null then
    v_request := weir_private.credit_request(operation, v_account.bucket, amount);
    v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
    if v_result.replayed then
      return v_result;
    end if;
  end if;

  v_change := case operation
    when 'deduct' then -amount
    when 'set' then weir_private.checked_bigint(amount::numeric - v_account.balance)
    else amount
  end;
  if not weir_private.passes_guard(v_account, v_change, allow_overdraft) then
    return weir_private.refuse_change(v_account, v_change, raising);
  end if;

  if v_change = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  elsif expires_at is not null then
    v_result := weir_private.append_grant(v_account, v_change, description, metadata, expires_at);
  else
    v_result := weir_private.append_entry(v_account, operation, v_change, description, metadata);
    if v_account.has_grants and v_change < 0 then
      perform weir_private.spend_grants(v_account, v_result.balance);
    end if;
  end if;

  if idempotency_key is not null then
    perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  end if;
  return v_result;
end
$$;

-- The public faces of change_credits. The planner inlines them, so they cost nothing.

create function weir.add_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'add', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  null, expires_at, current_user, raising => true);

comment on function weir.add_credits is
'Adds a positive amount. With `expires_at`, what is left of it then leaves the balance.';

create function weir.deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.deduct_credits is
'Deducts a positive amount. Raises WR001 if that would leave the bucket below its minimum.';

create function weir.try_deduct_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'deduct', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_deduct_credits is
'Like weir.deduct_credits, but returns a refusal as a row with `ok` false.';

create function weir.modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.modify_credits is
'Applies a signed, non-zero amount. A negative one meets the guard.';

create function weir.try_modify_credits(
  owner text, amount bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'modify', owner collate "C", amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_modify_credits is
'Like weir.modify_credits, but returns a refusal as a row with `ok` false.';

create function weir.set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.set_credits is
'Appends the difference to the given balance, if any. A negative difference meets the guard.';

create function weir.try_set_credits(
  owner text, balance bigint, description text default null, bucket text default 'default',
  metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.credit_result language sql
return weir_private.change_credits(
  'set', owner collate "C", balance, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_set_credits is
'Like weir.set_credits, but returns a refusal as a row with `ok` false.';

create function weir.credit_balance(
  owner text, bucket text default 'default', as_of timestamptz default null
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_bucket text collate "C" := weir_private.bucket_or_default(bucket);
  v_at timestamptz := coalesce(as_of, weir_private.now());
  v_balance bigint;
  v_has_expired boolean;
begin
  select ledger.balance,
         exists (select from weir_private.credit_grants g
                 where g.owner = v_owner and g.live and g.expires_at <= v_at)
  into v_balance, v_has_expired
  from weir_private.ledger_sum(v_owner, v_bucket, coalesce(as_of, 'infinity')) ledger;

  if v_has_expired then
    return v_balance - (select coalesce(sum(d.amount), 0)
                        from weir_private.due_expiries(v_owner, v_at) d where d.bucket = v_bucket);
  end if;
  return v_balance;
end
$$;

comment on function weir.credit_balance is
'A bucket''s balance, now or at `as_of`; 0 for an unknown owner. Takes no lock, and costs the same
however long the ledger is.';

create function weir.credit_available(owner text, bucket text default 'default') returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
begin
  return (weir_private.view_account(
    weir_private.valid_key('owner', owner) collate "C", weir_private.bucket_or_default(bucket),
    weir_private.now())).available;
end
$$;

comment on function weir.credit_available is 'A bucket''s balance less its open holds.';

-- Hops through the index from one bucket to the next, without reading their entries.
create function weir.credit_buckets(owner text) returns setof text
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  with recursive hops (owner, bucket) as (
    select weir_private.valid_key('owner', owner) collate "C", '' collate "C"
    union all
    select hops.owner,
           (select e.bucket from weir_private.credit_entries e
            where e.owner = hops.owner and e.bucket > hops.bucket order by e.bucket limit 1)
    from hops where hops.bucket is not null
  )
  select bucket from hops where bucket <> ''
$$;

comment on function weir.credit_buckets is 'The buckets in which an owner has entries, in order.';

create function weir.credit_total(
  owner text, buckets text[] default null, as_of timestamptz default null
) returns numeric
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select coalesce(sum(weir.credit_balance(owner, bucket, as_of)), 0)
  from weir.credit_buckets(owner) bucket
  where buckets is null or bucket = any (buckets collate "C")
$$;

comment on function weir.credit_total is 'The sum of the named buckets, or of all of an owner''s.';

create type weir.statement_line as (
  entry_id bigint,
  bucket text,
  amount bigint,
  balance bigint,
  kind text,
  description text,
  metadata jsonb,
  created_at timestamptz
);

comment on type weir.statement_line is 'An entry, with the balance that it left.';

create function weir.credit_statement(
  owner text,
  bucket text default 'default',
  after_entry_id bigint default null,
  max_entries integer default 100,
  newest_first boolean default false
) returns setof weir.statement_line
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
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
         p.kind, p.description, p.metadata, p.created_at
  from page p, opening
  order by case when newest_first then -p.entry_id else p.entry_id end;
end
$$;

comment on function weir.credit_statement is
'A page of a bucket''s entries with a running balance. For the next page, pass the last line''s id
as `after_entry_id`. Expired credit gets its line with the owner''s next write, or the sweep.';

create type weir.hold_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  hold_id bigint,
  expires_at timestamptz
);

comment on type weir.hold_result is
'The columns of weir.credit_result, and the hold. A hold writes no entry, so `entry_id` is null.';

-- Sets aside the grants that a deduction of this amount would have taken.
create function weir_private.pin_grants(
  account weir_private.account, amount bigint, held_until timestamptz
) returns void language plpgsql as $$
begin
  insert into weir_private.credit_pins (owner, grant_id, hold_id, amount, held_until)
  select account.owner, g.grant_id, account.next_id, least(g.ends, amount) - g.starts, held_until
  from weir_private.grants_in_line(account.owner, account.bucket, account.at) g
  where g.starts < amount;
end
$$;

create function weir_private.place_hold(
  owner text, amount bigint, ttl interval, bucket text, description text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, caller name, raising boolean
) returns weir.hold_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_account weir_private.account;
  v_request jsonb;
  v_result weir.hold_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  ttl := weir_private.valid_duration('ttl', coalesce(ttl, '15 minutes'));
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;

  v_account := weir_private.open_account(
    weir_private.valid_key('owner', owner), weir_private.bucket_or_default(bucket));
  v_request := weir_private.credit_request('hold', v_account.bucket, amount);
  v_result := weir_private.replay(v_result, owner, idempotency_key, v_request);
  if v_result.replayed then
    return v_result;
  end if;

  if not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    select *, null::bigint, null::timestamptz into v_result
    from weir_private.refuse_change(v_account, -amount, raising);
    return v_result;
  end if;
  perform weir_private.checked_bigint(v_account.available::numeric - amount);

  v_result := (true, null, -amount, v_account.available, v_account.minimum_balance,
               v_account.balance, false, v_account.next_id,
               weir_private.add_utc(v_account.at, ttl));
  insert into weir_private.credit_holds values (
    owner, v_result.hold_id, v_account.bucket, amount, description, metadata, v_account.at,
    v_result.expires_at);
  if v_account.has_grants then
    perform weir_private.pin_grants(v_account, amount, v_result.expires_at);
  end if;

  perform weir_private.remember(owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir.hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  current_user, raising => true);

comment on function weir.hold_credits is
'Reserves an amount until it is captured or released, or `ttl` passes. That lowers what is
available, but not the balance. Raises WR001 if a deduction of the amount would be refused.';

create function weir.try_hold_credits(
  owner text, amount bigint, ttl interval default '15 minutes', bucket text default 'default',
  description text default null, metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.hold_result language sql
return weir_private.place_hold(
  owner collate "C", amount, ttl, bucket, description, metadata, idempotency_key, allow_overdraft,
  current_user, raising => false);

comment on function weir.try_hold_credits is
'Like weir.hold_credits, but returns a refusal as a row with `ok` false.';

-- Locks the owner first, so that the hold cannot change after it is read.
create function weir_private.lock_hold(owner text, hold_id bigint)
returns weir_private.credit_holds language plpgsql as $$
declare
  v_hold weir_private.credit_holds;
begin
  hold_id := weir_private.valid_number('hold_id', hold_id, 1);
  perform weir_private.lock_owner(weir_private.valid_key('owner', owner), ids => 0);

  select * into v_hold from weir_private.credit_holds h
  where h.owner = lock_hold.owner and h.hold_id = lock_hold.hold_id;
  if not found then
    perform weir_private.bad_argument(
      'unknown_hold', format('%s has no hold %s', weir_private.quoted(owner), hold_id));
  end if;
  return v_hold;
end
$$;

create function weir_private.reject_settled(hold weir_private.credit_holds) returns void
language sql as $$
  select weir_private.bad_argument(
    'hold_settled',
    format('hold %s was already %s', hold.hold_id,
           case hold.captured when 0 then 'released' else 'captured for ' || hold.captured end),
    jsonb_build_object('hold_id', hold.hold_id, 'captured', hold.captured))
$$;

create function weir.extend_hold(owner text, hold_id bigint, ttl interval) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_ttl interval := weir_private.valid_duration('ttl', ttl);
  v_hold weir_private.credit_holds := weir_private.lock_hold(owner collate "C", hold_id);
  v_now timestamptz := weir_private.now();
  v_until timestamptz := greatest(v_hold.expires_at, weir_private.add_utc(v_now, v_ttl));
begin
  if v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  elsif v_now >= v_hold.expires_at then
    perform weir_private.bad_argument(
      'hold_lapsed',
      format('hold %s lapsed at %s', hold_id, weir_private.utc_text(v_hold.expires_at)));
  end if;

  update weir_private.credit_holds h set expires_at = v_until
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  update weir_private.credit_pins p set held_until = v_until
  where p.owner = v_hold.owner and p.hold_id = v_hold.hold_id;
  return v_until;
end
$$;

comment on function weir.extend_hold is
'Keeps an open hold for at least `ttl` from now, and returns when it will lapse.';

create view weir.credit_holds as
select
  owner, hold_id, bucket, amount,
  case
    when captured > 0 then 'captured'
    when captured = 0 then 'released'
    when expires_at <= (select weir_private.now()) then 'lapsed'
    else 'open'
  end as status,
  captured, description, metadata, created_at, expires_at
from weir_private.credit_holds;

comment on view weir.credit_holds is 'Every hold. `status` is open, lapsed, captured or released.';

-- Settling a hold. A release is a capture of nothing.
create function weir_private.settle_hold(
  owner text, hold_id bigint, amount bigint, allow_overdraft boolean, description text,
  metadata jsonb, caller name, raising boolean
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_hold weir_private.credit_holds;
  v_account weir_private.account;
  v_covered bigint;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, null);
  if allow_overdraft then
    perform weir_private.require_manage(caller, 'allow an overdraft');
  end if;

  v_hold := weir_private.lock_hold(owner, hold_id);
  amount := weir_private.valid_number('amount', coalesce(amount, v_hold.amount), 0);
  if v_hold.captured = amount then
    return jsonb_populate_record(v_result, v_hold.settlement || '{"replayed": true}');
  elsif v_hold.captured is not null then
    perform weir_private.reject_settled(v_hold);
  end if;

  -- What the hold covers passed the guard when it was placed. A lapsed hold covers nothing.
  v_account := weir_private.open_account(owner, v_hold.bucket);
  v_covered := case when v_account.at < v_hold.expires_at then v_hold.amount else 0 end;
  v_account.available := v_account.available + v_covered;
  if amount > v_covered and not weir_private.passes_guard(v_account, -amount, allow_overdraft) then
    return weir_private.refuse_change(v_account, -amount, raising);
  end if;

  delete from weir_private.credit_pins p
  where p.owner = v_hold.owner and p.hold_id = v_hold.hold_id;
  if amount = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  else
    v_result := weir_private.append_entry(
      v_account, 'capture', -amount, coalesce(description, v_hold.description),
      coalesce(metadata, v_hold.metadata), refers_to => hold_id);
  end if;
  if v_account.has_grants then
    perform weir_private.spend_grants(v_account, v_result.balance);
    v_result.balance := weir_private.balance_after_expiries(v_account);
  end if;

  update weir_private.credit_holds h
  set captured = settle_hold.amount, settlement = to_jsonb(v_result)
  where h.owner = v_hold.owner and h.hold_id = v_hold.hold_id;
  return v_result;
end
$$;

create function weir.capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising => true);

comment on function weir.capture_hold is
'Deducts `amount`, by default all that was held, and frees the rest. Any excess over the hold meets
the guard, and so does everything once the hold has lapsed; a refusal raises WR001 and leaves the
hold as it was. The same settlement again is a replay.';

create function weir.try_capture_hold(
  owner text, hold_id bigint, amount bigint default null, allow_overdraft boolean default null,
  description text default null, metadata jsonb default null
) returns weir.credit_result language sql
return weir_private.settle_hold(
  owner collate "C", hold_id, amount, allow_overdraft, description, metadata, current_user,
  raising => false);

comment on function weir.try_capture_hold is
'Like weir.capture_hold, but returns a refusal as a row with `ok` false.';

create function weir.release_hold(owner text, hold_id bigint) returns weir.credit_result
language sql
return weir.capture_hold(owner, hold_id, 0);

comment on function weir.release_hold is 'Frees all of a hold.';

-- How much of an entry has been undone by entries of one kind.
create function weir_private.reversed(entry weir_private.credit_entries, kind text) returns numeric
language sql stable as $$
  select coalesce(abs(sum(e.amount)), 0) from weir_private.credit_entries e
  where e.owner = entry.owner and e.refers_to = entry.entry_id and e.kind = reversed.kind
$$;

-- Gives the stretch from `starts` to `ends` of a deduction back to the grants that paid for it.
create function weir_private.return_to_grants(
  account weir_private.account, deduction_id bigint, starts numeric, ends numeric
) returns void language plpgsql as $$
begin
  perform weir_private.record_draws(array(
    select (account.owner, account.next_id, paid.grant_id, false,
            least(paid.upto, ends) - greatest(paid.upto - paid.size, starts)
           )::weir_private.credit_draws
    from (
      select d.grant_id, -sum(d.amount) as size,
             -sum(sum(d.amount)) over (order by g.expires_at, d.grant_id) as upto
      from weir_private.credit_draws d
      join weir_private.credit_grants g on g.owner = d.owner and g.grant_id = d.grant_id
      where d.owner = account.owner and d.entry_id = deduction_id
      group by g.expires_at, d.grant_id
    ) paid
    where paid.upto - paid.size < ends and starts < paid.upto));
end
$$;

create function weir.refund_credits(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_deduction weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('refund', null, amount, entry_id::text);
  v_account weir_private.account;
  v_refundable numeric;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);
  if v_deduction.amount > 0 or v_deduction.kind not in ('deduct', 'modify', 'set', 'capture') then
    perform weir_private.bad_argument(
      'not_a_deduction', format('entry %s is not a deduction, so it has no refund', entry_id));
  end if;

  v_account := weir_private.open_account(v_owner, v_deduction.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return v_result;
  end if;

  v_refundable := -v_deduction.amount::numeric - weir_private.reversed(v_deduction, 'refund');
  amount := coalesce(amount, v_refundable);
  if amount not between 1 and v_refundable then
    perform weir_private.bad_argument(
      'refund_too_large', format('entry %s has %s left to refund', entry_id, v_refundable),
      jsonb_build_object('refundable', v_refundable));
  end if;

  -- The last credit spent comes back first, as if the deduction had been that much smaller.
  v_result := weir_private.append_entry(
    v_account, 'refund', amount, description, metadata, refers_to => entry_id);
  perform weir_private.return_to_grants(v_account, entry_id, v_refundable - amount, v_refundable);
  perform weir_private.cover_debt(
    v_owner, v_account.bucket, v_result.entry_id, v_result.balance, v_account.at);
  v_result.balance := weir_private.balance_after_expiries(v_account);

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

comment on function weir.refund_credits is
'Gives back part of one deduction, by default all that is left of it. Refunds never add up to more
than the deduction, and refunded credit keeps the expiry that it had.';

-- Credit that does not expire is spent oldest first, so what the bucket has of it belongs to the
-- newest such additions. `lasting` is this addition's size, and `newer` that of the ones after it.
create function weir_private.left_of_addition(
  owner text, bucket text, entry_id bigint, lasting numeric, newer numeric
) returns bigint
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_now timestamptz := weir_private.now();
begin
  return coalesce(
    (select g.remaining - (select coalesce(sum(d.amount), 0)
                           from weir_private.due_expiries(g.owner, v_now) d
                           where d.grant_id = g.grant_id)
     from weir_private.credit_grants g
     where g.owner = left_of_addition.owner and g.grant_id = left_of_addition.entry_id),
    (select greatest(least(ledger.balance - expiring.total - newer, lasting), 0)
     from weir_private.ledger_sum(owner, bucket) ledger,
          (select coalesce(sum(g.remaining), 0)
           from weir_private.live_grants(owner, bucket, v_now) g) expiring (total)));
end
$$;

create view weir.credit_grants as
with additions as (
  select
    e.owner, e.entry_id, e.bucket, e.amount, e.description, e.metadata, e.created_at, e.expires_at,
    case when e.expires_at is null then e.amount + revoked.total else 0 end as lasting
  from weir_private.credit_entries as e
  cross join lateral (
    select coalesce(sum(r.amount), 0) as total from weir_private.credit_entries as r
    where r.owner = e.owner and r.refers_to = e.entry_id and r.kind = 'revoke'
  ) as revoked
  where e.amount > 0 and e.kind <> 'refund'
)

select
  a.owner, a.entry_id, a.bucket, a.amount,
  weir_private.left_of_addition(
    a.owner, a.bucket, a.entry_id, a.lasting,
    sum(a.lasting) over (partition by a.owner, a.bucket order by a.entry_id desc) - a.lasting
  ) as remaining,
  a.expires_at, a.description, a.metadata, a.created_at
from additions as a;

comment on view weir.credit_grants is
'Every addition, with what is left of it now. `expires_at` is null if it does not expire.';

create function weir.revoke_grant(
  owner text, entry_id bigint, amount bigint default null, description text default null,
  metadata jsonb default null, idempotency_key text default null
) returns weir.credit_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_owner text collate "C" := weir_private.valid_key('owner', owner);
  v_addition weir_private.credit_entries := weir_private.find_entry(v_owner, entry_id);
  v_request jsonb := weir_private.credit_request('revoke', null, amount, entry_id::text);
  v_account weir_private.account;
  v_left bigint;
  v_result weir.credit_result;
begin
  perform weir_private.valid_notes(description, metadata, idempotency_key),
          weir_private.valid_number('amount', coalesce(amount, 1), 1);

  v_account := weir_private.open_account(v_owner, v_addition.bucket);
  v_result := weir_private.replay(v_result, v_owner, idempotency_key collate "C", v_request);
  if v_result.replayed then
    return v_result;
  end if;

  select g.remaining into v_left from weir.credit_grants g
  where g.owner = v_owner and g.bucket = v_addition.bucket and g.entry_id = v_addition.entry_id;
  if not found then
    perform weir_private.bad_argument(
      'not_an_addition', format('entry %s is not an addition, so it cannot be revoked', entry_id));
  elsif amount > v_left then
    perform weir_private.bad_argument(
      'revocation_too_large', format('only %s is left of entry %s', v_left, entry_id),
      jsonb_build_object('remaining', v_left));
  end if;

  amount := coalesce(amount, v_left);
  if amount = 0 then
    v_result := weir_private.credit_accepted(v_account, 0, null);
  else
    v_result := weir_private.append_entry(
      v_account, 'revoke', -amount, description, metadata, refers_to => entry_id);
    perform weir_private.record_draws(array[
      (v_owner, v_result.entry_id, entry_id, false, -amount)::weir_private.credit_draws])
    where v_addition.expires_at is not null;
  end if;

  perform weir_private.remember(v_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

comment on function weir.revoke_grant is
'Takes back what is left of one addition, or `amount` of that, and leaves the others alone. Neither
the guard nor a hold stands in its way. What was already spent stays spent.';

create type weir.transfer_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  to_entry_id bigint
);

comment on type weir.transfer_result is
'The columns of weir.credit_result for the sender, and the entry that the receiver got.';

-- The credit that neither expires nor is held; null if the bucket has no expiring credit.
create function weir_private.transferable(account weir_private.account) returns bigint
language sql stable as $$
  select greatest(least(account.available - sum(g.free), account.balance - sum(g.remaining)), 0)
  from weir_private.live_grants(account.owner, account.bucket, account.at) g
  having count(*) > 0
$$;

create function weir_private.transfer(
  from_owner text, to_owner text, amount bigint, description text, bucket text, metadata jsonb,
  idempotency_key text, allow_overdraft boolean, raising boolean
) returns weir.transfer_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_from weir_private.account;
  v_to weir_private.account;
  v_request jsonb;
  v_transferable bigint;
  v_result weir.transfer_result;
begin
  amount := weir_private.valid_number('amount', amount, 1);
  bucket := weir_private.bucket_or_default(bucket);
  perform weir_private.valid_notes(description, metadata, idempotency_key);
  if weir_private.valid_key('from_owner', from_owner)
     = weir_private.valid_key('to_owner', to_owner) then
    perform weir_private.bad_argument('same_owner', 'a transfer needs two different owners');
  end if;

  -- In sorted order, so that transfers in opposite directions cannot deadlock.
  perform weir_private.lock_owner(least(from_owner, to_owner), ids => 0);
  perform weir_private.lock_owner(greatest(from_owner, to_owner), ids => 0);
  v_from := weir_private.open_account(from_owner, bucket);
  v_request := weir_private.credit_request('transfer', bucket, amount, to_owner);
  v_result := weir_private.replay(v_result, from_owner, idempotency_key, v_request);
  if v_result.replayed then
    return v_result;
  end if;

  v_transferable := weir_private.transferable(v_from);
  if amount > v_transferable or not weir_private.passes_guard(v_from, -amount, allow_overdraft) then
    v_from.available := least(v_from.available, v_transferable);
    select *, null::bigint into v_result from weir_private.refuse_change(v_from, -amount, raising);
    return v_result;
  end if;

  v_to := weir_private.open_account(to_owner, bucket);
  perform weir_private.append_entry(
    v_to, 'transfer', amount, description, metadata,
    refers_to => v_from.next_id, other_owner => from_owner);
  select *, v_to.next_id into v_result from weir_private.append_entry(
    v_from, 'transfer', -amount, description, metadata,
    refers_to => v_to.next_id, other_owner => to_owner);

  perform weir_private.remember(from_owner, idempotency_key, v_request, to_jsonb(v_result));
  return v_result;
end
$$;

create function weir.transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.transfer_result language sql
return weir_private.transfer(
  from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, raising => true);

comment on function weir.transfer_credits is
'Moves credit that does not expire to the same bucket of another owner, as two linked entries.
Raises WR001 if the sender lacks it. The idempotency key belongs to the sender.';

create function weir.try_transfer_credits(
  from_owner text, to_owner text, amount bigint, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.transfer_result language sql
return weir_private.transfer(
  from_owner collate "C", to_owner, amount, description, bucket, metadata, idempotency_key,
  allow_overdraft, raising => false);

comment on function weir.try_transfer_credits is
'Like weir.transfer_credits, but returns a refusal as a row with `ok` false.';

-- The first half of a batch: parse the changes, lock their owners, and decide each in memory, with
-- the guard that single calls use.

create type weir_private.batch_change as (
  owner text collate "C",
  bucket text collate "C",
  amount bigint,
  description text,
  metadata jsonb,
  idempotency_key text collate "C",
  allow_overdraft boolean
);

create type weir_private.batch_outcome as (
  place integer,
  change weir_private.batch_change,
  at timestamptz,
  result weir.credit_result
);

create function weir_private.parse_changes(changes jsonb) returns weir_private.batch_change[]
language plpgsql as $$
declare
  v_item jsonb;
  v_place integer;
  v_change weir_private.batch_change;
  v_changes weir_private.batch_change[] := array[]::weir_private.batch_change[];
  v_detail text;
begin
  for v_item, v_place in
    select item, place::integer
    from jsonb_array_elements(weir_private.valid_batch('changes', changes))
      with ordinality i (item, place)
  loop
    v_item := weir_private.valid_item(
      v_item, '{owner,amount,description,bucket,metadata,idempotency_key,allow_overdraft}');
    v_change := (
      v_item ->> 'owner', v_item ->> 'bucket', (v_item ->> 'amount')::bigint,
      v_item ->> 'description', nullif(v_item -> 'metadata', 'null'), v_item ->> 'idempotency_key',
      (v_item ->> 'allow_overdraft')::boolean)::weir_private.batch_change;
    v_change.bucket := weir_private.bucket_or_default(v_change.bucket);
    if weir_private.valid_key('owner', v_change.owner) is not null
       and weir_private.valid_amount('modify', v_change.amount) is not null
       and weir_private.valid_notes(
         v_change.description, v_change.metadata, v_change.idempotency_key) then
      v_changes[v_place] := v_change;
    end if;
  end loop;
  return v_changes;
exception when data_exception then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

-- The first result of the change's key, from earlier in this batch or from an earlier call.
create function weir_private.replay_change(
  change weir_private.batch_change, earlier weir_private.batch_outcome
) returns weir.credit_result language plpgsql as $$
declare
  v_request jsonb := weir_private.credit_request('modify', change.bucket, change.amount);
  v_result weir.credit_result := earlier.result;
begin
  if earlier.place is null then
    return weir_private.replay(v_result, change.owner, change.idempotency_key, v_request);
  end if;
  perform weir_private.require_same_request(
    change.idempotency_key,
    weir_private.credit_request('modify', (earlier.change).bucket, (earlier.change).amount),
    v_request);
  v_result.replayed := true;
  return v_result;
end
$$;

-- Goes owner by owner, in lock order, and through each owner's changes in the order given.
create function weir_private.decide_changes(changes weir_private.batch_change[])
returns weir_private.batch_outcome[] language plpgsql as $$
declare
  v_step record;
  v_place integer;
  v_change weir_private.batch_change;
  v_account weir_private.account;
  v_accounts weir_private.account[];
  v_key_places integer[];  -- where in this batch each key was used up
  v_now timestamptz;
  v_id bigint;
  v_result weir.credit_result;
  v_outcomes weir_private.batch_outcome[] :=
    array_fill(null::weir_private.batch_outcome, array[cardinality(changes)]);
  v_detail text;
begin
  for v_step in
    select c.ordinality as place,
           row_number() over (partition by c.owner order by c.ordinality) = 1 as opens_owner,
           count(*) over (partition by c.owner) as owner_changes,
           dense_rank() over (order by c.owner, c.bucket)::integer as account,
           dense_rank() over (order by c.owner, c.idempotency_key)::integer as key
    from unnest(changes) with ordinality c
    order by c.owner, c.ordinality
  loop
    v_place := v_step.place;
    v_change := changes[v_place];
    if v_step.opens_owner then
      v_account := weir_private.open_account(v_change.owner, v_change.bucket, v_step.owner_changes);
      v_now := v_account.at;
      v_id := v_account.next_id;
    else
      v_account := coalesce(
        v_accounts[v_step.account],
        weir_private.view_account(v_change.owner, v_change.bucket, v_now));
      v_id := v_id + 1;
    end if;

    v_result := case when v_change.idempotency_key is not null then
      weir_private.replay_change(v_change, v_outcomes[v_key_places[v_step.key]]) end;
    if v_result.replayed is null then
      if weir_private.passes_guard(v_account, v_change.amount, v_change.allow_overdraft) then
        v_result := weir_private.credit_accepted(v_account, v_change.amount, v_id);
        v_account.balance := v_result.balance;
        v_account.available := v_account.available + v_change.amount;
        v_key_places[v_step.key] := v_place;
      else
        v_result := weir_private.credit_refused(v_account, v_change.amount);
      end if;
    end if;
    v_accounts[v_step.account] := v_account;
    v_outcomes[v_place] := (v_place, v_change, v_now, v_result)::weir_private.batch_outcome;
  end loop;
  return v_outcomes;
exception when data_exception or sqlstate 'WR101' then
  get stacked diagnostics v_detail = pg_exception_detail;
  perform weir_private.fail_at('change', v_place, sqlstate, sqlerrm, v_detail);
  return null;
end
$$;

create type weir.batch_result as (
  ok boolean,
  entry_id bigint,
  requested bigint,
  available bigint,
  minimum_balance bigint,
  balance bigint,
  replayed boolean,
  position integer,
  refused boolean
);

comment on type weir.batch_result is
'The columns of weir.credit_result, and the change''s position, from 1. `refused` marks the changes
that the guard turned down; in an atomic batch one of those makes `ok` false for all.';

-- What spend_grants does for one entry, for a bucket's share of a batch.
create function weir_private.spend_grants_in_batch(
  owner text, bucket text, at timestamptz, entry_ids bigint[], balances bigint[]
) returns void language plpgsql as $$
declare
  v_entry record;
  v_left numeric;
begin
  perform weir_private.draw_on_grants(owner, bucket, entry_ids[1], at);
  for v_entry in select * from unnest(entry_ids, balances) e (entry_id, balance) loop
    if v_left is null or v_entry.balance < v_left then
      perform weir_private.cover_debt(owner, bucket, v_entry.entry_id, v_entry.balance, at);
      v_left := (select sum(g.remaining) from weir_private.live_grants(owner, bucket, at) g);
      exit when v_left is null;
    end if;
  end loop;
end
$$;

create function weir_private.write_changes(outcomes weir_private.batch_outcome[]) returns void
language plpgsql as $$
declare
  v_share record;
begin
  for v_share in
    with accepted as (
      select (o.change).*, o.at, o.result from unnest(outcomes) o
      where (o.result).ok and not (o.result).replayed
    ), entries as (
      insert into weir_private.credit_entries
        (owner, entry_id, bucket, amount, kind, description, metadata, created_at)
      select owner, (result).entry_id, bucket, amount, 'modify', description, metadata, at
      from accepted
    ), requests as (
      insert into weir_private.credit_requests
      select owner, idempotency_key, weir_private.credit_request('modify', bucket, amount),
             to_jsonb(result)
      from accepted where idempotency_key is not null
    )
    select a.owner, a.bucket, a.at, array_agg((result).entry_id order by (result).entry_id) as ids,
           array_agg((result).balance order by (result).entry_id) as balances,
           exists (select from weir_private.credit_grants g
                   where g.owner = a.owner and g.bucket = a.bucket and g.live) as has_grants
    from accepted a group by a.owner, a.bucket, a.at
  loop
    perform weir_private.append_subtotals(v_share.owner, v_share.bucket);
    if v_share.has_grants then
      perform weir_private.spend_grants_in_batch(
        v_share.owner, v_share.bucket, v_share.at, v_share.ids, v_share.balances);
    end if;
  end loop;
end
$$;

create function weir_private.modify_batch(changes jsonb, atomic boolean, raising boolean)
returns setof weir.batch_result
language plpgsql
set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set jit = off as $$
declare
  v_outcomes weir_private.batch_outcome[] :=
    weir_private.decide_changes(weir_private.parse_changes(changes));
  v_refusal jsonb;
begin
  if atomic then
    select jsonb_build_object('position', o.place) || weir_private.shortfall(
             (o.change).owner, (o.change).bucket, r.requested, r.available, r.minimum_balance)
    into v_refusal
    from unnest(v_outcomes) o, lateral (select (o.result).*) r
    where not r.ok limit 1;
  end if;

  if v_refusal is null then
    perform weir_private.write_changes(v_outcomes);
    return query select (o.result).*, o.place, not (o.result).ok from unnest(v_outcomes) o;
  elsif raising then
    perform weir_private.fail_at(
      'change', (v_refusal -> 'position')::integer, 'WR001', v_refusal ->> 'message',
      (v_refusal - 'message')::text);
  else
    return query
    select false, null::bigint, r.requested, r.available, r.minimum_balance,
           case when not r.ok then r.balance end, false, o.place, not r.ok
    from unnest(v_outcomes) o, lateral (select (o.result).*) r;
  end if;
end
$$;

create function weir.modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => true)
$$;

comment on function weir.modify_credits_batch is
'Applies up to 10,000 changes as if in the order given, and returns a row for each. A change is an
object with the arguments of weir.modify_credits. A refused change has `ok` false, and the others go
ahead; with `atomic`, it raises WR001 and none does.';

create function weir.try_modify_credits_batch(changes jsonb, atomic boolean default false)
returns setof weir.batch_result
language sql security definer set search_path = pg_catalog, pg_temp as $$
  select * from weir_private.modify_batch(changes, atomic, raising => false)
$$;

comment on function weir.try_modify_credits_batch is
'Like weir.modify_credits_batch, but a refused atomic batch returns its rows, all with `ok` false.';

-- A money bucket is an ordinary bucket whose amounts are minor units of one currency.
create table weir_private.credit_currencies (
  bucket text collate "C" primary key,
  currency text collate "C" not null,
  scale integer not null
);

create view weir.money_buckets as
select bucket, currency, scale from weir_private.credit_currencies;

comment on view weir.money_buckets is 'What weir.configure_money has set.';

create function weir.configure_money(bucket text, currency text, scale integer) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_new weir_private.credit_currencies := (
    weir_private.valid_name('bucket', bucket), weir_private.valid_name('currency', currency),
    weir_private.valid_number('scale', scale, 0, 18));
begin
  if exists (select from weir_private.credit_currencies c where c = v_new) then
    return;
  end if;
  perform weir_private.require_read_committed('setting a currency');

  -- The delete waits for money calls in progress, and fails those that have an older snapshot.
  delete from weir_private.credit_currencies c where c.bucket = v_new.bucket;
  if exists (select from weir_private.credit_entries e where e.bucket = v_new.bucket) then
    perform weir_private.bad_argument(
      'currency_fixed',
      format('bucket %s has entries, so its currency and scale are fixed',
             weir_private.quoted(bucket)));
  end if;
  insert into weir_private.credit_currencies values (v_new.*);
end
$$;

comment on function weir.configure_money is
'Gives a bucket, for all owners, a currency and a number of decimals. They are fixed once the bucket
has entries.';

-- The value of 1 in the ledger, such as 0.01.
create function weir_private.minor_unit(bucket text, currency text) returns numeric
language plpgsql stable as $$
declare
  v_kept weir_private.credit_currencies;
begin
  select * into v_kept from weir_private.credit_currencies c where c.bucket = minor_unit.bucket;
  if not found then
    perform weir_private.bad_argument(
      'not_a_money_bucket',
      format('bucket %s has no currency; see weir.configure_money', weir_private.quoted(bucket)));
  elsif v_kept.currency <> weir_private.valid_name('currency', currency) then
    perform weir_private.bad_argument(
      'currency_mismatch',
      format('bucket %s holds %s, not %s', weir_private.quoted(bucket),
             weir_private.quoted(v_kept.currency), weir_private.quoted(currency)));
  end if;
  return ('1e-' || v_kept.scale)::numeric;
end
$$;

create function weir_private.in_minor_units(amount numeric, unit numeric) returns bigint
language plpgsql as $$
begin
  if amount in ('NaN', 'Infinity', '-Infinity') then
    perform weir_private.bad_argument(
      'invalid_amount', format('amount must be a finite number, not %s', amount));
  elsif min_scale(amount) > scale(unit) then
    perform weir_private.bad_argument(
      'too_many_decimals',
      format('amount has %s decimals; the bucket keeps %s', min_scale(amount), scale(unit)));
  end if;
  return case when amount is not null then weir_private.checked_bigint(div(amount, unit)) end;
end
$$;

create type weir.money_result as (
  ok boolean,
  entry_id bigint,
  requested numeric,
  available numeric,
  minimum_balance numeric,
  balance numeric,
  replayed boolean,
  currency text
);

comment on type weir.money_result is 'The columns of weir.credit_result in whole currency units.';

create function weir_private.change_money(
  operation text, owner text, amount numeric, currency text, description text, bucket text,
  metadata jsonb, idempotency_key text, allow_overdraft boolean, expires_at timestamptz,
  caller name, raising boolean
) returns weir.money_result
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
  v_bucket text := weir_private.bucket_or_default(bucket);
  v_unit numeric;
  v_result weir.money_result;
begin
  -- Keeps the scale from changing under this call.
  perform from weir_private.credit_currencies c where c.bucket = v_bucket for key share;
  v_unit := weir_private.minor_unit(v_bucket, currency);

  select r.ok, r.entry_id, r.requested * v_unit, r.available * v_unit, r.minimum_balance * v_unit,
         r.balance * v_unit, r.replayed, currency
  into v_result
  from weir_private.change_credits(
    operation, owner, weir_private.in_minor_units(amount, v_unit), description, v_bucket, metadata,
    idempotency_key, allow_overdraft, expires_at, caller, raising => false) r;

  if raising and not v_result.ok then
    perform weir_private.raise_shortfall(weir_private.shortfall(
      owner, v_bucket, v_result.requested, v_result.available, v_result.minimum_balance));
  end if;
  return v_result;
end
$$;

create function weir.money_balance(
  owner text, currency text, bucket text default 'default', as_of timestamptz default null
) returns numeric
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
  select weir.credit_balance(owner, bucket, as_of)
    * weir_private.minor_unit(weir_private.bucket_or_default(bucket) collate "C", currency)
$$;

comment on function weir.money_balance is 'weir.credit_balance, for a money bucket.';

create function weir.add_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  expires_at timestamptz default null
) returns weir.money_result language sql
return weir_private.change_money(
  'add', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  null, expires_at, current_user, raising => true);

comment on function weir.add_money is 'weir.add_credits, for a money bucket.';

create function weir.deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.deduct_money is 'weir.deduct_credits, for a money bucket.';

create function weir.try_deduct_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'deduct', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_deduct_money is 'weir.try_deduct_credits, for a money bucket.';

create function weir.modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.modify_money is 'weir.modify_credits, for a money bucket.';

create function weir.try_modify_money(
  owner text, amount numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'modify', owner collate "C", amount, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_modify_money is 'weir.try_modify_credits, for a money bucket.';

create function weir.set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => true);

comment on function weir.set_money is 'weir.set_credits, for a money bucket.';

create function weir.try_set_money(
  owner text, balance numeric, currency text, description text default null,
  bucket text default 'default', metadata jsonb default null, idempotency_key text default null,
  allow_overdraft boolean default null
) returns weir.money_result language sql
return weir_private.change_money(
  'set', owner collate "C", balance, currency, description, bucket, metadata, idempotency_key,
  allow_overdraft, null, current_user, raising => false);

comment on function weir.try_set_money is 'weir.try_set_credits, for a money bucket.';

-- Records the expiries of one owner, and says whether it found one. One owner at a time, so that
-- the sweep never holds two locks. Owners who are busy are left to their own next write.
create function weir_private.sweep_credits(at timestamptz) returns boolean
language plpgsql as $$
declare
  v_owner text collate "C";
begin
  select o.owner into v_owner
  from weir_private.credit_grants g
  join weir_private.credit_owners o on o.owner = g.owner
  where g.live and g.expires_at <= at
    and g.remaining > (
      select coalesce(sum(p.amount), 0) from weir_private.credit_pins p
      where p.owner = g.owner and p.grant_id = g.grant_id and p.held_until > at)
  order by g.expires_at
  limit 1
  for no key update of o skip locked;

  if not found then
    return false;
  end if;
  perform weir_private.open_account(v_owner, 'default');
  delete from weir_private.credit_pins p where p.owner = v_owner and p.held_until <= at;
  return true;
end
$$;

create type weir.credit_problem as (
  owner text,
  bucket text,
  problem text,
  entry_id bigint,
  expected numeric,
  actual numeric
);

comment on type weir.credit_problem is
'`expected` follows from the ledger, and `actual` is stored. `entry_id` may be a hold''s id.';

-- One branch for each thing that is derived from the ledger. A filter on owner reaches them all.
create view weir_private.credit_problems (owner, bucket, problem, entry_id, expected, actual) as
select s.owner, s.bucket, 'subtotal', s.entry_id, s.expected, s.balance
from (
  select
    owner, bucket, entry_id, max(balance) as balance,
    sum(sum(amount)) over (partition by owner, bucket order by created_at, entry_id) as expected
  from (
    select owner, bucket, created_at, entry_id, amount, null as balance
    from weir_private.credit_entries
    union all
    select owner, bucket, created_at, entry_id, null as amount, balance
    from weir_private.credit_subtotals
  ) as merged
  group by owner, bucket, created_at, entry_id
) as s
where s.balance is not null and s.balance is distinct from s.expected

union all
select e.owner, null, 'version', max(e.entry_id), max(e.entry_id), o.version
from weir_private.credit_entries as e
left join weir_private.credit_owners as o on e.owner = o.owner
group by e.owner, o.version
having coalesce(o.version, 0) < max(e.entry_id)

union all
select e.owner, e.bucket, 'grant_remaining', e.entry_id, coalesce(d.total, 0), g.remaining
from weir_private.credit_entries as e
left join weir_private.credit_grants as g
  on e.owner = g.owner and e.entry_id = g.grant_id
    and e.bucket = g.bucket and e.expires_at = g.expires_at
left join (
  select owner, grant_id, sum(amount) as total from weir_private.credit_draws
  group by owner, grant_id
) as d on e.owner = d.owner and e.entry_id = d.grant_id
where e.expires_at is not null and g.remaining is distinct from coalesce(d.total, 0)

union all
select g.owner, g.bucket, 'grant_without_entry', g.grant_id, null, g.remaining
from weir_private.credit_grants as g
left join weir_private.credit_entries as e on g.owner = e.owner and g.grant_id = e.entry_id
where e.expires_at is null

union all
select g.owner, g.bucket, 'grants_exceed_balance', null, ledger.total, g.total
from (
  select owner, bucket, sum(remaining) as total from weir_private.credit_grants
  group by owner, bucket
) as g
cross join lateral (
  select sum(e.amount) as total from weir_private.credit_entries as e
  where e.owner = g.owner and e.bucket = g.bucket
) as ledger
where g.total > greatest(ledger.total, 0)

union all
select d.owner, e.bucket, 'draws', d.entry_id, e.amount, sum(d.amount)
from weir_private.credit_draws as d
left join weir_private.credit_entries as e on d.owner = e.owner and d.entry_id = e.entry_id
group by d.owner, d.entry_id, e.bucket, e.amount, e.kind
having e.amount is null
  or sum(d.amount) not between least(e.amount, 0) and greatest(e.amount, 0)
  or (e.kind in ('expiry', 'revoke') and sum(d.amount) <> e.amount)

union all
select h.owner, h.bucket, 'hold_capture', h.hold_id, -e.amount, h.captured
from weir_private.credit_holds as h
left join weir_private.credit_entries as e
  on h.owner = e.owner and h.hold_id = e.refers_to and e.kind = 'capture'
where coalesce(h.captured, 0) <> coalesce(-e.amount, 0)

union all
select p.owner, h.bucket, 'hold_pins', p.hold_id, h.amount, sum(p.amount)
from weir_private.credit_pins as p
left join weir_private.credit_holds as h
  on p.owner = h.owner and p.hold_id = h.hold_id
    and p.held_until = h.expires_at and h.captured is null
group by p.owner, p.hold_id, h.bucket, h.amount
having sum(p.amount) > coalesce(h.amount, 0)

union all
select e.owner, e.bucket, 'refunds_exceed_deduction', e.entry_id, -e.amount::numeric, sum(r.amount)
from weir_private.credit_entries as r
inner join weir_private.credit_entries as e on r.owner = e.owner and r.refers_to = e.entry_id
where r.kind = 'refund'
group by e.owner, e.entry_id
having sum(r.amount) + e.amount > 0

union all
select e.owner, e.bucket, 'transfer', e.entry_id, -e.amount, other.amount
from weir_private.credit_entries as e
left join weir_private.credit_entries as other
  on e.other_owner = other.owner and e.refers_to = other.entry_id and e.entry_id = other.refers_to
where e.kind = 'transfer' and other.amount is distinct from -e.amount

union all
select
  r.owner, e.bucket, 'idempotency_result', (r.result ->> 'entry_id')::bigint, e.amount,
  (r.result ->> 'requested')::numeric
from weir_private.credit_requests as r
left join weir_private.credit_entries as e
  on r.owner = e.owner and (r.result ->> 'entry_id')::bigint = e.entry_id
where r.result ->> 'entry_id' is not null
  and e.amount is distinct from (r.result ->> 'requested')::bigint;

create function weir.verify_credits(owner text default null) returns setof weir.credit_problem
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_custom_plan set jit = off as $$
declare
  v_owner text collate "C" := owner;
begin
  return query
  select * from weir_private.credit_problems p where v_owner is null or p.owner = v_owner;
end
$$;

comment on function weir.verify_credits is
'A row for each disagreement between the ledger and anything derived from it, for one owner or for
all. It reads every entry concerned, from one snapshot, and takes no lock.';





create view weir_private.levels (level, rank, marker) as
values
  ('read', 1, 'weir_private.level_read()'),
  ('use', 2, 'weir_private.level_use()'),
  ('manage', 3, 'weir_private.level_manage()');

-- The public functions and views that each level adds; a try_ form goes with its plain one.
-- Whatever is not named here is for the installing role alone.
create view weir_private.public_access as
select unnest(added.names) as name, levels.level, levels.rank
from (values
  ('read', array[
    'schema_version', 'settings',
    'check_deduction', 'credit_available', 'credit_balance', 'credit_buckets', 'credit_entries',
    'credit_grants', 'credit_holds', 'credit_settings', 'credit_statement', 'credit_total',
    'money_balance', 'money_buckets', 'verify_credits'
  ]),
  ('use', array[
    'capture_hold', 'deduct_credits', 'deduct_money', 'extend_hold', 'hold_credits', 'release_hold'
  ]),
  ('manage', array[
    'add_credits', 'add_money', 'modify_credits', 'modify_credits_batch', 'modify_money',
    'refund_credits', 'revoke_grant', 'set_credits', 'set_money', 'transfer_credits'
  ])
) as added (level, names)
inner join weir_private.levels on added.level = levels.level;

-- Every grant on anything of ours, other than its owner's. Grantee 0 is PUBLIC.
create view weir_private.granted as
with schemas as (
  select oid, nspname, nspowner, nspacl from pg_namespace
  where nspname in ('weir', 'weir_private')
),

objects (object, owner, acl) as (
  select 'schema ' || nspname, nspowner, nspacl from schemas
  union all
  select 'table ' || c.oid::regclass, c.relowner, c.relacl
  from pg_class as c inner join schemas as s on c.relnamespace = s.oid
  union all
  select
    'routine ' || p.oid::regprocedure, p.proowner, coalesce(p.proacl, acldefault('f', p.proowner))
  from pg_proc as p inner join schemas as s on p.pronamespace = s.oid
)

select distinct objects.object, item.grantee
from objects, aclexplode(objects.acl) as item
where item.grantee <> objects.owner;

create view weir.access_levels as
select distinct on (item.grantee) pg_get_userbyid(item.grantee)::text as role, levels.level
from weir_private.levels
inner join pg_proc as marker on marker.proname = 'level_' || levels.level
cross join aclexplode(marker.proacl) as item
where marker.pronamespace = 'weir_private'::regnamespace
  and item.grantee not in (0, marker.proowner)
order by item.grantee asc, levels.rank desc;

comment on view weir.access_levels is 'The roles that weir.grant_access has given a level.';

create function weir_private.revoke_all_access() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  for v_grant in select * from weir_private.granted loop
    execute format(
      'revoke all on %s from %s cascade', v_grant.object,
      case v_grant.grantee when 0 then 'public' else v_grant.grantee::regrole::text end);
  end loop;
end
$$;

-- A level's public functions and views, and the private functions that these call with the caller's
-- rights. Such calls are bound when the function or view is created, so the role needs EXECUTE on
-- them but no USAGE on weir_private: it can run them only as we composed them, and never name one.
create function weir_private.privileges_of(level text) returns setof text
language sql stable as $$
  with recursive names as (
    select a.name from weir_private.public_access a, weir_private.levels l
    where l.level = privileges_of.level and a.rank <= l.rank
  ), views as (
    select c.oid from pg_class c join names on names.name = c.relname
    where c.relnamespace = 'weir'::regnamespace and c.relkind = 'v'
  ), routines as (
    select p.oid from pg_proc p join names on p.proname in (names.name, 'try_' || names.name)
    where p.pronamespace = 'weir'::regnamespace
    union
    select d.refobjid
    from views
    join pg_rewrite r on r.ev_class = views.oid
    join pg_depend d on (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
    where d.refclassid = 'pg_proc'::regclass
    union
    select d.refobjid
    from routines
    join pg_proc p on p.oid = routines.oid and not p.prosecdef
    join pg_depend d on (d.classid, d.objid) = ('pg_proc'::regclass, p.oid)
    where d.refclassid = 'pg_proc'::regclass
  )
  values ('usage on schema weir')
  union all
  select 'execute on routine ' || l.marker from weir_private.levels l
  where l.rank <= (select rank from weir_private.levels where levels.level = privileges_of.level)
  union all
  select 'select on ' || oid::regclass from views
  union all
  select 'execute on routine ' || oid::regprocedure from routines
$$;

-- Makes the grants match `levels`, an object of role names, and nothing more. Every migration after
-- the first ends with weir_private.reset_access(), so levels cover new functions.
create function weir_private.reset_access(levels jsonb default '{}') returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_grant record;
begin
  update weir_private.settings set only_row = true;  -- one change of grants at a time
  select coalesce(jsonb_object_agg(role, level), '{}') || levels into levels
  from weir.access_levels;
  perform weir_private.revoke_all_access();
  for v_grant in
    select l.key as role, privilege
    from jsonb_each_text(jsonb_strip_nulls(levels)) l, weir_private.privileges_of(l.value) privilege
  loop
    execute format('grant %s to %I', v_grant.privilege, v_grant.role);
  end loop;
end
$$;

-- Roles that hold the rights of `role` and can name private functions too, as members of
-- pg_read_all_data can. They could call the steps of a transition with forged arguments.
create function weir_private.roles_that_could_forge(role text) returns setof name
language sql stable as $$
  select r.rolname
  from pg_roles r, pg_namespace n
  where n.nspname = 'weir_private'
    and pg_has_role(r.oid, role::name, 'usage')
    and has_schema_privilege(r.oid, n.oid, 'usage')
    and not pg_has_role(r.oid, n.nspowner, 'member')
$$;

create function weir_private.valid_role(role text) returns text
language plpgsql as $$
begin
  if not exists (select from pg_roles where rolname = weir_private.valid_name('role', role)) then
    perform weir_private.bad_argument(
      'unknown_role', format('role %s does not exist', weir_private.quoted(role)));
  end if;
  return role;
end
$$;

create function weir.grant_access(role text, level text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  v_unsafe text;
begin
  if level is null or level not in (select l.level from weir_private.levels l) then
    perform weir_private.bad_argument(
      'unknown_level',
      format('level must be read, use or manage, not %s', weir_private.quoted(level)));
  end if;
  perform weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), level));

  v_unsafe := (select min(unsafe) from weir_private.roles_that_could_forge(role) unsafe);
  if v_unsafe is not null then
    perform weir_private.bad_argument(
      'unsafe_role',
      format('role %s can reach schema weir_private, as members of pg_read_all_data and '
             'pg_write_all_data can, so a level would let it forge records',
             weir_private.quoted(v_unsafe)),
      jsonb_build_object('role', v_unsafe));
  end if;
end
$$;

comment on function weir.grant_access is
'Sets a role''s level to read, use or manage; each includes the one before. Levels survive upgrades.
Any other grant on pgweir''s objects is removed.';

create function weir.revoke_access(role text) returns void
language sql set search_path = pg_catalog, pg_temp as $$
  select weir_private.reset_access(jsonb_build_object(weir_private.valid_role(role), null))
$$;

comment on function weir.revoke_access is 'Takes a role''s level away.';



-- Starts from no grants at all, whatever default privileges the installing role has.
do $$ begin perform weir_private.revoke_all_access(); end $$;

insert into weir_private.schema_versions (version) values (1);
